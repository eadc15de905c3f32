# Every setting, with its default. docs/running.md says where each is described.
defaults:
  - schema
  - _self_
  - data: digits
  - partition: dirichlet
  - server: average
  - method: fedquad
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

clients: null             # null: 10, or the number of sites
participation: 1.0        # the fraction of the clients that is drawn each round
rounds: 20
seed: 0
output: null              # null: a new folder under outputs/
resume: null              # a run's folder, to go on with it
tensorboard: false

data:                     # conf/data/ has the rest
  images: null            # the folder of a manifest's images; null: at or under the manifest's own
  range: null             # [LOW,HIGH], the stored values that are black and white; null: the data's
  columns:                # a manifest's headings; null: the usual ones; none: it has no such column
    path: null
    label: null
    site: null
    split: null
    group: null
  rules: 2                # how files are read; 1 in a run that FedQuad 0.2 began

method:
  sampler: batch          # batch: partners from the batch, one pass; offline: a pass for each role
  mining: random          # random, semihard, hard

model:
  backbone: cnn           # cnn, resnet18, resnet18_gn, timm/NAME
  embedding: 128
  frozen: false
  bn_momentum: 0.3439     # per step; 1 - 0.9^4, as the paper's four passes give
  whiten: false           # start from a first layer that whitens the first clients' patches
  readout: none           # plain, mirrored: end with a classifier solved from feature sums

local:
  epochs: 5
  batch_size: 128
  lr: 0.001
  schedule: constant      # decay: from half way, linearly toward zero
  optimizer: adam         # adam, sgd
  momentum: 0.9           # Adam's first moment, or SGD's momentum
  weight_decay: 1.0e-5
  batching: pairs         # pairs: batches of same-class pairs; shuffle
  augment: none           # none, flip, flip_crop
  keep_optimizer: false   # true: a client keeps its optimiser's state between rounds

eval:
  every: 5                # rounds between evaluations; 0: the last round alone
  full: false             # true: kNN and the probe at every evaluation, not just the last
  untrained: true         # score the untrained network, as the floor
  local_models: false     # measure the local models' embeddings before aggregation
  local_only: false       # also train and score each client alone
  validation: 0.0         # the fraction of the training images held out for validation
  patience: null          # stop after this many evaluations with no better validation score
  positive_class: null    # of two classes; null: the second by name
  scores: [head, knn, probe]  # those to compute
  calibrate: true         # fit the classifier's confidence on validation images
  calibration_share: null # held out to calibrate on; null: a tenth of your own images, if need be

runtime:
  nodes: 1                # simulated SuperNodes under `fedquad train`
  threads: null           # that train one client; null: by the cores and the clients' sizes
  device: auto            # auto, cpu, cuda; mps runs on the CPU
  precision: auto         # auto, fp32, bf16
  memory: null            # GB that a run may use; null: the machine's, up to 4 a core or 8 in all
  ray_address: null       # a Ray cluster to join

faults:
  dropout: 0.0            # the chance that a selected client drops out
  quorum: 0.5             # the fraction of a round's clients that must deliver
  round_timeout: null     # seconds; null: an hour at real sites, none in simulation
  connect_timeout: 300.0  # seconds to wait for nodes

privacy:
  min_class_count: 0      # a real site never goes below 5

hydra:
  output_subdir: null
  run:
    dir: .
  help:
    template: |
      usage: fedquad train [OVERRIDE ...]       one run
             fedquad train -m [OVERRIDE ...]    a sweep, such as method=fedavg,fedquad seed=0,1,2

      Groups, chosen as GROUP=OPTION:

      $APP_CONFIG_GROUPS
      Settings, changed as KEY=VALUE:

      $CONFIG
      `fedquad train --hydra-help` lists Hydra's own flags.
