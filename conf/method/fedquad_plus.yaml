# @package _global_
# Our own recipe, on FedQuad's budget. docs/methods.md explains each part.
defaults:
  - fedquad@method
  - override /server: momentum
  - _self_

method:
  name: fedquad_plus
model:
  whiten: true
  readout: mirrored
local:
  lr: 0.002
  schedule: decay
  augment: flip
server:
  momentum: 0.7
