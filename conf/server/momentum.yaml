# FedAvgM: momentum on the step from the old model to the average.
name: momentum
lr: 1.0
momentum: 0.9
