# @package _global_
method: {beta: 0.5, m1: 1.0, m2: 0.5}
