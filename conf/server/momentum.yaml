# FedAvgM: momentum on the step from the old model to the average.
name: momentum
momentum: 0.9
