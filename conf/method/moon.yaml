# Cross-entropy, and a contrast between the global model and the client's previous one.
name: moon
mu: ${if_equal:${data.name},cifar10,5.0,1.0}
temperature: 0.5
first_visit: untrained    # the previous model of a client that has none: untrained, none
terms:
  cross_entropy:
    type: CrossEntropy
  contrast:
    type: ModelContrast
    weight: ${method.mu}
    temperature: ${method.temperature}
    first_visit: ${method.first_visit}
