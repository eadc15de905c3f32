# @package _global_
# The paper's figures of inter-class over intra-class distance.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      data: cifar10,cifar100
      seed: 0,1,2
      clients: 200
      partition.alpha: inf,0.5,0.3
      method: fedavg,supcon,triplet,quadruplet,moon,fedquad
