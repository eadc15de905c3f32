# @package _global_
model: {frozen: true, whiten: false}
local: {augment: none}
