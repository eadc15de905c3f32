# @package _global_
# Our own: fedquad_plus where most images have no label. docs/unlabelled.md explains each part.
defaults:
  - fedquad_plus
  - _self_

method:
  name: fedquad_semi
  keep: 0.7       # the share of a client's unlabelled images that get the teacher's label
  momentum: 0.9   # of the teacher, for each round
  warm_up: 0.5    # the share of the rounds on the labelled images alone
  terms:
    teacher:
      type: PseudoLabels
      keep: ${method.keep}
      momentum: ${method.momentum}
      warm_up: ${method.warm_up}
data:
  unlabelled: true
local:
  batch_size: 64
