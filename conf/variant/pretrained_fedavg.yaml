# @package _global_
method: {name: fedavg_pretrained, beta: 0}
