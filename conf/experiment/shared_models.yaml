# @package _global_
# The methods that train one shared model from labels, on Table 5's hardest split.
clients: 2000
participation: 0.01
eval:
  every: 0
  scores: [head]
  validation: 0.1
  untrained: false
  calibrate: false
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      data: cifar10
      seed: 0
      method: >-
        fedavg,fedquad,fedquad_plus,ccvr,fedetf,fedlc,fedrs,fedntd,feddecorr,feduv,fedmetric,
        fedexp,fednova,feddyn,fedtrip,fedsam,fedprox,scaffold,moon,fedproc,fedrcl,metric_learning,
        supcon,triplet,quadruplet,fedquad_no_ce
