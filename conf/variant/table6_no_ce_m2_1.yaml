# @package _global_
defaults:
  - override /method: fedquad_no_ce
method: {m2: 1.0}
