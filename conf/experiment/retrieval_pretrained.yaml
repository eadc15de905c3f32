# @package _global_
# The question of `retrieval`, on the frozen features of fedquad_pretrained.
data:
  unseen_classes: 0.5
eval:
  scores: [head]
  calibrate: false
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      data: cifar100
      seed: 0,1,2
      method: fedquad_pretrained
      +variant: glob(pretrained*)
