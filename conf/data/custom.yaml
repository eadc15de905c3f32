# Your own images: class folders, a CSV manifest or an .npz. See docs/data.md.
name: custom
path: null
size: null
channels: null
test_fraction: 0.2
cache: null
