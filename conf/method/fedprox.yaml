# Cross-entropy, and mu / 2 times the squared distance to the global parameters.
name: fedprox
mu: 0.01
terms:
  cross_entropy:
    type: CrossEntropy
  proximal:
    type: Proximal
    weight: ${method.mu}
