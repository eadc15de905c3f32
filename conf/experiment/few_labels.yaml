# @package _global_
# FedMatch's setting: 5,000 labels over 100 clients. With the unlabelled images, and without.
defaults:
  - override /method: fedquad_semi
  - override /partition: iid
data:
  labelled: 0.11111   # of the 45,000 images that aren't held out
clients: 100
participation: 0.05
rounds: 200
eval:
  validation: 0.1
  every: 50
  scores: [head]
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      data: cifar10
      data.unlabelled: true,false
