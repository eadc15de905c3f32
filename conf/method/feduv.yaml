# Cross-entropy, with embeddings kept apart and predictions kept as varied as a balanced batch's.
name: feduv
uniformity: 0.5
variance: 2.5
terms:
  cross_entropy:
    type: CrossEntropy
  uniformity:
    type: Uniformity
    weight: ${method.uniformity}
  variance:
    type: PredictionVariance
    weight: ${method.variance}
