# Downloaded once, unless path names class folders or the official archive.
name: cifar10
path: null
size: 32
channels: 3
test_fraction: 0.2
cache: null
