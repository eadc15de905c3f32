# @package _global_
# The centralised counterpart of a method: one client with all images and one unbroken optimiser.
defaults:
  - override /partition: iid

clients: 1
local:
  keep_optimizer: true
