# @package _global_
# FedQuad on the cached features of a pretrained backbone. docs/pretrained.md explains each part.
defaults:
  - fedquad@method
  - _self_

method:
  name: fedquad_pretrained
  # Embeddings have length 1, so no two are more than 2 apart.
  m1: 0.5
  m2: 0.25
data:
  size: 112
model:
  backbone: timm/vit_small_patch14_dinov2.lvd142m
  frozen: true
  embedding: null
  unit_length: true
  readout: head
local:
  epochs: 1
  batch_size: 32
  # Larger steps can undo what the pretrained blocks know.
  lr: ${if_equal:${model.tuned_blocks},0,0.0003,0.00005}
eval:
  every: 0  # the head that counts is solved after the last round
rounds: 10
