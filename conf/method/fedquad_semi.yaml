# @package _global_
# Our own: fedquad_plus where most images have no label. docs/unlabelled.md explains each part.
defaults:
  - fedquad_plus
  - _self_

method:
  name: fedquad_semi
  keep: 0.8       # the share of a client's unlabelled images that get the teacher's label
  momentum: 0.9   # of the teacher, for each round
  warm_up: 0.6    # of the rounds, over which that share grows from 0
  terms:
    teacher:
      type: PseudoLabels
      keep: ${method.keep}
      momentum: ${method.momentum}
      warm_up: ${method.warm_up}
data:
  unlabelled: true
local:
  epochs: 2
  batch_size: 32
  lr: 0.0015
