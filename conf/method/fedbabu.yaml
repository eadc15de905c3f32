# The head stays at its random start. After the last round, each client tunes the whole model.
name: fedbabu
tuning_epochs: 5
stages:
  body:
    fixed: [head]
  tuning:
    model: final
    epochs: ${method.tuning_epochs}
terms:
  cross_entropy:
    type: CrossEntropy
