# Cross-entropy, and a pull that cancels each client's drift. The server adds the mean drift.
name: feddyn
alpha: 0.1
terms:
  cross_entropy:
    type: CrossEntropy
  dynamic:
    type: DynamicRegulariser
    weight: ${method.alpha}
