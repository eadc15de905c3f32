# @package _global_
# Cross-entropy under SGD, with updates normalised so that clients with more steps count no more.
defaults:
  - fedavg@method
  - _self_

method:
  name: fednova
  terms:
    normalised:
      type: NormalisedAveraging
      optimizer: ${local.optimizer}
      momentum: ${local.momentum}
local:
  optimizer: sgd
  lr: 0.01
