# @package _global_
# Table 5: few clients take part.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      data: cifar10,cifar100,tiny_imagenet
      seed: 0,1,2
      clients: 200,2000
      participation: 0.01,0.05
      method: fedavg,supcon,triplet,quadruplet,moon,fedquad
