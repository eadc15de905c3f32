# @package _global_
defaults:
  - override /method: fedquad_no_ce
method: {m1: 5.0}
