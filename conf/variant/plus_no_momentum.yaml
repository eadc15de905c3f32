# @package _global_
server: {momentum: 0.0}
