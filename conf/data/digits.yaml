# 1,797 handwritten digits that ship in scikit-learn.
name: digits
path: null
size: 8
channels: 1
test_fraction: 0.2
cache: null
