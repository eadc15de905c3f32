# Downloaded once, unless path names the official archive, packed or unpacked.
name: tiny_imagenet
size: 64
channels: 3
