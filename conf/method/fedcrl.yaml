# Local heads, a contrast with the shared prototypes, and a blend of own and global body.
name: fedcrl
beta: 1.0
temperature: 0.1
gamma: 0.8
parameters:
  local: [head]
terms:
  cross_entropy:
    type: CrossEntropy
  contrast:
    type: BlendedContrast
    weight: ${method.beta}
    temperature: ${method.temperature}
    gamma: ${method.gamma}
