# @package _global_
model: {readout: mirrored}
