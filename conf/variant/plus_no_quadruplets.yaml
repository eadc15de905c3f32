# @package _global_
method: {beta: 0.0}
