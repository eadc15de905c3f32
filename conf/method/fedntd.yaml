# Cross-entropy, and distillation from the global model over the wrong classes.
name: fedntd
beta: 1.0
temperature: 1.0
terms:
  cross_entropy:
    type: CrossEntropy
  distillation:
    type: NotTrueDistillation
    weight: ${method.beta}
    temperature: ${method.temperature}
