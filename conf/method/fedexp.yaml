# Cross-entropy, and a server step that is longer when the clients' updates disagree.
name: fedexp
epsilon: 0.001
terms:
  cross_entropy:
    type: CrossEntropy
  extrapolation:
    type: Extrapolation
    epsilon: ${method.epsilon}
