# @package _global_
# Table 1's centralised rows. Its federated rows are those of Tables 2 to 4 at 10 clients.
defaults:
  - centralised
  - _self_

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      data: cifar10,cifar100,tiny_imagenet
      method: fedavg,supcon,triplet,quadruplet
