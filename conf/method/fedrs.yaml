# Cross-entropy, with the logits of the classes that the client lacks scaled down.
name: fedrs
alpha: 0.5
terms:
  restricted:
    type: RestrictedSoftmax
    alpha: ${method.alpha}
