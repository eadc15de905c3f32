# FedAvg, and at the end a head that is fitted to draws from each class's pooled Gaussian.
name: ccvr
draws: 200
terms:
  cross_entropy:
    type: CrossEntropy
  virtual:
    type: VirtualEmbeddings
    draws: ${method.draws}
