# Cross-entropy, with a head of each client's own.
name: fedper
parameters:
  local: [head]
terms:
  cross_entropy:
    type: CrossEntropy
