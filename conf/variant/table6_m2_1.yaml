# @package _global_
method: {m2: 1.0}
