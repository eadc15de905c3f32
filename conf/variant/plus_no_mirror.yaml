# @package _global_
model: {readout: plain}
