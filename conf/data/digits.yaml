# 1,797 handwritten digits that ship in scikit-learn.
name: digits
size: 8
channels: 1
