# @package _global_
model: {whiten: false}
