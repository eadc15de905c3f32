# Cross-entropy on cosines with a fixed simplex, shifted by the client's class counts.
name: fedetf
scale: 1.0    # at the start; it is learnt
parameters:
  frozen: [head]
terms:
  simplex:
    type: SimplexHead
    scale: ${method.scale}
