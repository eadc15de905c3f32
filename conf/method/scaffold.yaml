# Cross-entropy, with gradients corrected by control variates.
name: scaffold
terms:
  cross_entropy:
    type: CrossEntropy
  control:
    type: ControlVariates
