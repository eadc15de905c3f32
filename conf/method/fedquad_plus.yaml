# @package _global_
# Our own recipe, on FedQuad's budget. docs/methods.md explains each part.
defaults:
  - fedquad@method
  - override /server: plus
  - _self_

method:
  name: fedquad_plus
model:
  # Only the paper's network has a first layer to whiten, and only if that is trained.
  whiten: ${if_equal:${model.backbone},cnn,${if_equal:${model.frozen},true,false,true},false}
  readout: mirrored
local:
  lr: 0.002
  schedule: decay
  augment: flip_crop
