# @package _global_
local: {augment: none}
