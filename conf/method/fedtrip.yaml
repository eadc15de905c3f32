# Cross-entropy, a pull to the global parameters, and a push from the client's previous ones.
name: fedtrip
mu: 1.0
terms:
  cross_entropy:
    type: CrossEntropy
  triplet:
    type: TripletProximal
    weight: ${method.mu}
