# FedAdam (Reddi et al.), which has no bias correction.
name: adam
lr: 0.01
momentum: 0.9
