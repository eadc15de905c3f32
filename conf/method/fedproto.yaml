# Each client has a model of its own, and shares only its classes' mean embeddings.
name: fedproto
beta: 1.0
parameters:
  local: [backbone, embedding, head]
terms:
  cross_entropy:
    type: CrossEntropy
  prototypes:
    type: PrototypeDistance
    weight: ${method.beta}
