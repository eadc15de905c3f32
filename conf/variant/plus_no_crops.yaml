# @package _global_
local: {augment: flip}
