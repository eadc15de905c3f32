# Cross-entropy, and each anchor held nearer to its own class than to two others.
defaults:
  - fedavg
  - fedquad_no_ce
  - _self_

name: fedquad
