# @package _global_
# MoCo on each client's images, with no label read, and the query encoders averaged.
method:
  name: fedmoco
  temperature: 0.2
  momentum: 0.9   # of the key encoder, for each step
  queue: 512      # earlier keys that serve as negatives
  terms:
    contrast:
      type: MoCo
      temperature: ${method.temperature}
      momentum: ${method.momentum}
      queue: ${method.queue}
data:
  unlabelled: true
model:
  embedding: 0    # the features are the embedding, and only the loss sees the projector
  unit_length: true
local:
  augment: simclr
