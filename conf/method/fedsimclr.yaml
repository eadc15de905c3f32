# @package _global_
# SimCLR on each client's images, with no label read, and the models averaged.
method:
  name: fedsimclr
  temperature: 0.2
  terms:
    contrast:
      type: SimCLR
      temperature: ${method.temperature}
data:
  unlabelled: true
model:
  embedding: 0    # the features are the embedding, and only the loss sees the projector
  unit_length: true
local:
  augment: simclr
