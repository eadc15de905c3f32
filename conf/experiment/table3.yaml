# @package _global_
# Table 3: every client takes part.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      data: cifar100
      seed: 0,1,2
      clients: 10,50,200
      partition.alpha: inf,0.5,0.3
      method: fedavg,supcon,triplet,quadruplet,moon,fedquad
