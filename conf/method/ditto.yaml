# FedAvg, and at each client a personal model that is pulled toward the global one.
name: ditto
mu: 1.0    # the paper's lambda
personal_epochs: ${local.epochs}
stages:
  personal:
    model: personal
    epochs: ${method.personal_epochs}
  shared:
    terms: [cross_entropy]
terms:
  cross_entropy:
    type: CrossEntropy
  proximal:
    type: Proximal
    weight: ${method.mu}
