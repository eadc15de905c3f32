# Cross-entropy, the supervised contrastive loss, and a penalty on class-mates that are too alike.
name: fedrcl
beta: 1.0
temperature: 0.05
threshold: 0.7
terms:
  cross_entropy:
    type: CrossEntropy
  supcon:
    type: SupCon
    temperature: ${method.temperature}
  relaxation:
    type: Relaxation
    weight: ${method.beta}
    temperature: ${method.temperature}
    threshold: ${method.threshold}
