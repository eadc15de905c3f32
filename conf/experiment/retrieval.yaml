# @package _global_
# Does the quadruplet loss give a better embedding of classes never trained on? From scratch.
data:
  unseen_classes: 0.5
eval:
  every: 0
  scores: [head]
  calibrate: false
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      data: cifar100
      seed: 0,1,2
      method: fedavg,supcon,fedquad
