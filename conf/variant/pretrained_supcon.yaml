# @package _global_
method:
  name: supcon_pretrained
  beta: 0
  terms:
    cross_entropy: {weight: 0}
    supcon: {type: SupCon, temperature: 0.07}
