# Each client trains its own head for local.epochs, and then the shared body under it.
name: fedrep
body_epochs: 1
parameters:
  local: [head]
stages:
  head:
    only: [head]
  body:
    fixed: [head]
    epochs: ${method.body_epochs}
  last_head:    # so that it fits the final body
    model: final
    only: [head]
terms:
  cross_entropy:
    type: CrossEntropy
