# Downloaded once, unless path names class folders or the official archive.
name: cifar100
size: 32
channels: 3
