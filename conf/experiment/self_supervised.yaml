# @package _global_
# How far does training with no label at all lift kNN above the untrained network?
data:
  labelled: 0
clients: 10
participation: 0.2
rounds: 30
model:
  whiten: true
server:
  name: momentum
  momentum: 0.5
local:
  epochs: 1
  batch_size: 64
  lr: 0.002
  schedule: decay
eval:
  every: 0
  scores: [knn]
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      data: cifar10
      method: fedsimclr,fedmoco
