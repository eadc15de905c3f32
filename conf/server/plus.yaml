# FedAvgM with the momentum of the method fedquad_plus.
name: momentum
momentum: 0.7
