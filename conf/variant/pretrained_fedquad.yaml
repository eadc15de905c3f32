# @package _global_
method: {name: fedquad_pretrained}
