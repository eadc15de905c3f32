# @package _global_
# The personalised methods, and two that share a model, on each client's own test images.
clients: 100
participation: 0.1
rounds: 10
partition:
  alpha: 0.1
local:
  epochs: 1
  batch_size: 32
eval:
  every: 0
  scores: [head]
  personal: true
  untrained: false
  calibrate: false
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      data: cifar10
      seed: 0
      method: fedavg,fedquad_plus,fedper,fedbn,fedproto,fedcrl,fedrep,ditto,fedbabu,fedpcl
