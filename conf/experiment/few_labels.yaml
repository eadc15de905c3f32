# @package _global_
# FedMatch's setting: 5,000 labels over 100 clients. With the unlabelled images, and without.
defaults:
  - override /method: fedquad_semi
  - override /partition: iid
data:
  labelled: 0.1
clients: 100
participation: 0.05
rounds: 200
eval:
  every: 0
  scores: [head]
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      data: cifar10
      data.unlabelled: true,false
