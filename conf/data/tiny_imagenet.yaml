# Downloaded once, unless path names the official archive, packed or unpacked.
name: tiny_imagenet
path: null
size: 64
channels: 3
test_fraction: 0.2
cache: null
