# @package _global_
method: {beta: 1.0}
