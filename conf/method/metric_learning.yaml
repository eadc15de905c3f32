# Cross-entropy, and any loss and miner of pytorch-metric-learning, by their class names.
name: metric_learning
beta: 1.0
loss: MultiSimilarityLoss
loss_settings: {}
miner: null
miner_settings: {}
terms:
  cross_entropy:
    type: CrossEntropy
  metric:
    type: MetricLearning
    weight: ${method.beta}
    criterion: ${method.loss}
    criterion_settings: ${method.loss_settings}
    miner: ${method.miner}
    miner_settings: ${method.miner_settings}
