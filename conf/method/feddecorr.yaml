# Cross-entropy, and a penalty on correlations between the embedding's dimensions.
name: feddecorr
beta: 0.1
terms:
  cross_entropy:
    type: CrossEntropy
  decorrelation:
    type: Decorrelation
    weight: ${method.beta}
