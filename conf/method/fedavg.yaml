# Cross-entropy alone.
name: fedavg
terms:
  cross_entropy:
    type: CrossEntropy
