# FedAvgM with the momentum of the method fedquad_plus.
name: momentum
lr: 1.0
momentum: 0.7
