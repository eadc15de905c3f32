# Cross-entropy, with BatchNorm layers of each client's own.
name: fedbn
parameters:
  local: [BatchNorm]
terms:
  cross_entropy:
    type: CrossEntropy
