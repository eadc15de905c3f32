# @package _global_
# A local projection of a frozen backbone, contrasted with the global prototypes and each client's.
method:
  name: fedpcl
  temperature: 0.07
  parameters:
    local: [embedding, head]
  terms:
    contrast:
      type: ClientContrast
      temperature: ${method.temperature}
model:
  backbone: timm/resnet18.a1_in1k
  frozen: true
  unit_length: true
