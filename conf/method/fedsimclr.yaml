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
local:
  augment: simclr
