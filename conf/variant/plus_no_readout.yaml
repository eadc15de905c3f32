# @package _global_
model: {readout: none}
