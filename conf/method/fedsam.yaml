# Cross-entropy, with each gradient taken a distance of rho uphill.
name: fedsam
rho: 0.05
terms:
  cross_entropy:
    type: CrossEntropy
  sharpness:
    type: SharpnessAware
    weight: ${method.rho}
