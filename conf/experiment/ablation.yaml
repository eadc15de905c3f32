# @package _global_
# fedquad_plus, with one part taken away at a time.
clients: 2000
participation: 0.01
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      data: cifar10
      seed: 0,1,2
      method: fedquad_plus
      +variant: glob(plus*)
