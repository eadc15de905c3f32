# @package _global_
# Table 6: the weight, the margins, and cross-entropy.
clients: 10
rounds: 5
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      data: cifar10
      partition.alpha: inf
      +variant: glob(table6_*)
