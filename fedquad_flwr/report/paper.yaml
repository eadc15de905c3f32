# The accuracies, in percent, that the authors of "Enhancing Federated Quadruplet Learning: Stochastic
# Client Selection and Embedding Stability Analysis" published in their Tables 1 to 6.
#
# A figure's settings are those of its entry under `tables` and of its column, together with those
# that hold for the whole paper.

# What the paper states for all its runs. What it leaves open, such as the sampler, may be anything.
stated:
  mode: simulation
  model.backbone: cnn
  model.embedding: 128
  model.frozen: false
  model.whiten: false
  model.readout: none
  local.schedule: constant
  local.epochs: 5
  local.batch_size: 128
  local.optimizer: adam
  local.lr: 0.001
  local.momentum: 0.9
  local.weight_decay: 1.0e-5
  local.augment: none
  server.name: average
  server.lr: 1.0
  server.momentum: 0.0
  partition.feature_skew: 0.0
  partition.label_noise: 0.0
  privacy.epsilon: null
  faults.dropout: 0.0
  eval.validation: 0.0
sizes: {cifar10: 32, cifar100: 32, tiny_imagenet: 64}

# What holds unless an entry says otherwise: with several clients, and for FedQuad's variants.
federated: {participation: 1.0, partition.name: dirichlet}
fedquad: {method.beta: 0.5, method.m1: 1.0, method.m2: 0.5}

# What a table varies besides the data, the clients and alpha.
varied:
  5: [participation]
  6: [method.beta, method.m1, method.m2]

# Printed under every table, and then under single ones.
note: >-
  The paper is "Enhancing Federated Quadruplet Learning: Stochastic Client Selection and Embedding
  Stability Analysis". It does not say how it scores a model, so compare its figure with each of
  ours.
notes:
  1: We take its centralised runs to be 20 rounds of 5 epochs.
  5: It gives no split for this table; ours is alpha=0.5.

# Each entry is a table, or a part of one.
tables:
- table: 1
  settings: {data.name: cifar10}
  columns: [{clients: 1}]
  rows:
    fedavg:     [82.57]
    supcon:     [76.67]
    triplet:    [64.52]
    quadruplet: [67.72]

- table: 1
  settings: {data.name: cifar10}
  columns: &table1
    - {clients: 10, partition.alpha: .inf}
    - {clients: 10, partition.alpha: 0.5}
    - {clients: 10, partition.alpha: 0.3}
  rows:
    fedavg:     [81.26, 77.34, 74.05]
    supcon:     [71.06, 69.46, 68.07]
    triplet:    [59.67, 60.77, 40.42]
    quadruplet: [62.79, 64.18, 47.27]
    moon:       [76.86, 61.43, 49.69]
    fedquad:    [82.35, 80.83, 80.13]

- table: 1
  settings: {data.name: cifar100}
  columns: [{clients: 1}]
  rows:
    fedavg:     [50.96]
    supcon:     [37.33]
    triplet:    [39.43]
    quadruplet: [40.33]

- table: 1
  settings: {data.name: cifar100}
  columns: *table1
  rows:
    fedavg:     [51.33, 47.56, 44.32]
    supcon:     [34.79, 36.21, 36.72]
    triplet:    [36.29, 35.26, 33.01]
    quadruplet: [39.49, 35.96, 33.92]
    moon:       [26.32, 25.73, 26.10]
    fedquad:    [51.27, 50.64, 48.55]

- table: 1
  settings: {data.name: tiny_imagenet}
  columns: [{clients: 1}]
  rows:
    fedavg:     [70.83]
    supcon:     [17.92]
    triplet:    [30.08]
    quadruplet: [33.56]

- table: 1
  settings: {data.name: tiny_imagenet}
  columns: *table1
  rows:
    fedavg:     [36.12, 32.52, 29.56]
    supcon:     [15.70, 15.42, 15.52]
    triplet:    [22.52, 21.22, 21.20]
    quadruplet: [35.78, 23.26, 21.74]
    moon:       [26.82, 24.54, 21.88]
    fedquad:    [35.82, 35.32, 35.06]

- table: 2
  settings: {data.name: cifar10}
  columns: &table2
    - {clients: 10, partition.alpha: .inf}
    - {clients: 50, partition.alpha: .inf}
    - {clients: 200, partition.alpha: .inf}
    - {clients: 10, partition.alpha: 0.5}
    - {clients: 50, partition.alpha: 0.5}
    - {clients: 200, partition.alpha: 0.5}
    - {clients: 10, partition.alpha: 0.3}
    - {clients: 50, partition.alpha: 0.3}
    - {clients: 200, partition.alpha: 0.3}
  rows:
    fedavg:     [79.86 ± 0.28, 70.53 ± 0.09, 61.46 ± 0.44, 76.85 ± 0.86, 68.61 ± 0.46, 59.82 ± 0.21, 74.03 ± 1.37, 67.60 ± 0.67, 58.57 ± 0.76]
    supcon:     [71.55 ± 0.77, 50.27 ± 0.08, 46.92 ± 0.51, 68.88 ± 3.33, 49.75 ± 0.05, 46.38 ± 0.41, 69.07 ± 1.32, 49.53 ± 0.21, 46.29 ± 0.03]
    triplet:    [74.25 ± 0.40, 61.23 ± 0.10, 54.86 ± 0.62, 64.60 ± 3.68, 60.48 ± 0.58, 54.25 ± 0.30, 55.53 ± 3.10, 57.97 ± 0.25, 54.46 ± 0.23]
    quadruplet: [76.77 ± 0.28, 72.32 ± 0.17, 61.66 ± 0.65, 70.30 ± 0.14, 59.45 ± 0.43, 61.12 ± 2.10, 58.79 ± 2.42, 68.68 ± 0.62, 58.76 ± 0.01]
    moon:       [79.03 ± 0.11, 71.02 ± 0.33, 60.51 ± 0.57, 69.23 ± 2.63, 69.36 ± 0.22, 59.94 ± 0.09, 64.19 ± 2.35, 68.04 ± 0.46, 59.08 ± 0.32]
    fedquad:    [82.37 ± 0.25, 72.37 ± 0.17, 63.02 ± 0.01, 80.76 ± 0.22, 69.80 ± 0.19, 59.86 ± 0.21, 79.45 ± 0.67, 68.03 ± 0.79, 59.46 ± 0.21]

- table: 3
  settings: {data.name: cifar100}
  columns: *table2
  rows:
    fedavg:     [51.52 ± 0.15, 35.23 ± 0.17, 24.86 ± 0.84, 47.75 ± 0.31, 36.28 ± 0.13, 24.33 ± 0.13, 44.95 ± 0.44, 35.23 ± 0.17, 23.84 ± 0.21]
    supcon:     [35.05 ± 0.21, 27.28 ± 0.56, 20.22 ± 0.21, 36.00 ± 0.21, 27.01 ± 0.58, 19.34 ± 0.11, 36.41 ± 0.22, 26.87 ± 0.32, 19.01 ± 0.18]
    triplet:    [36.56 ± 0.19, 27.56 ± 0.12, 23.83 ± 0.29, 35.10 ± 0.47, 30.89 ± 4.56, 23.63 ± 0.74, 33.96 ± 0.96, 28.42 ± 0.15, 24.26 ± 0.15]
    quadruplet: [37.85 ± 0.45, 29.67 ± 0.41, 25.83 ± 0.47, 34.69 ± 0.89, 29.64 ± 0.09, 25.53 ± 0.38, 32.21 ± 1.21, 29.93 ± 0.24, 25.57 ± 0.63]
    moon:       [37.09 ± 0.61, 23.72 ± 0.02, 14.69 ± 0.32, 32.80 ± 0.35, 21.46 ± 0.16, 13.63 ± 0.36, 31.43 ± 1.72, 20.09 ± 0.46, 13.06 ± 0.02]
    fedquad:    [51.49 ± 0.16, 36.59 ± 0.41, 26.07 ± 0.17, 50.77 ± 0.24, 31.55 ± 5.32, 26.95 ± 0.31, 50.56 ± 0.04, 34.96 ± 0.41, 26.90 ± 0.16]

- table: 4
  settings: {data.name: tiny_imagenet}
  columns: *table2
  rows:
    fedavg:     [35.62 ± 0.45, 24.77 ± 0.08, 15.82 ± 0.14, 31.99 ± 0.37, 23.33 ± 0.16, 15.25 ± 0.40, 29.36 ± 0.16, 22.65 ± 0.21, 14.44 ± 0.28]
    supcon:     [15.40 ± 0.35, 13.15 ± 0.16, 13.42 ± 1.42, 15.63 ± 0.21, 13.20 ± 0.02, 11.98 ± 0.02, 15.59 ± 0.17, 13.32 ± 0.18, 12.14 ± 0.11]
    triplet:    [22.87 ± 0.56, 17.06 ± 0.19, 14.63 ± 0.44, 22.09 ± 0.67, 17.38 ± 0.47, 14.85 ± 0.27, 21.15 ± 0.40, 17.22 ± 0.51, 14.62 ± 0.36]
    quadruplet: [35.33 ± 0.57, 24.46 ± 0.12, 15.83 ± 0.33, 23.17 ± 0.29, 23.16 ± 0.33, 13.81 ± 0.17, 21.64 ± 0.00, 22.62 ± 0.17, 13.34 ± 0.35]
    moon:       [26.84 ± 0.20, 22.67 ± 1.53, 21.70 ± 0.26, 16.69 ± 0.13, 14.17 ± 0.47, 12.61 ± 0.19, 11.05 ± 0.11,  9.94 ± 0.22, 11.05 ± 0.11]
    fedquad:    [35.92 ± 0.18, 16.90 ± 0.12, 12.98 ± 2.82, 35.32 ± 0.23, 13.38 ± 0.48, 10.53 ± 0.03, 34.99 ± 0.37, 12.76 ± 0.19, 10.03 ± 0.20]

- table: 5
  settings: {participation: 0.01, partition.alpha: 0.5}
  columns: &table5
    - {data.name: cifar10, clients: 200}
    - {data.name: cifar10, clients: 2000}
    - {data.name: cifar100, clients: 200}
    - {data.name: cifar100, clients: 2000}
    - {data.name: tiny_imagenet, clients: 200}
    - {data.name: tiny_imagenet, clients: 2000}
  rows:
    fedavg:     [31.24 ± 3.64, 34.24 ± 3.18,  9.08 ± 1.08,  8.59 ± 0.73,  5.11 ± 0.23,  3.97 ± 0.32]
    supcon:     [44.29 ± 0.27, 43.67 ± 0.44, 16.84 ± 0.20, 17.21 ± 0.28, 11.56 ± 0.31,  9.93 ± 0.31]
    triplet:    [45.35 ± 0.60, 45.50 ± 0.53, 17.53 ± 0.30, 16.03 ± 0.34, 12.47 ± 0.51, 10.57 ± 0.30]
    quadruplet: [52.96 ± 0.23, 50.61 ± 0.29, 16.01 ± 0.54, 15.92 ± 0.53, 14.92 ± 0.24, 11.55 ± 0.30]
    moon:       [28.99 ± 5.24, 15.59 ± 0.58,  5.16 ± 0.59,  1.45 ± 0.16,  4.80 ± 0.09,  3.97 ± 0.34]
    fedquad:    [53.03 ± 0.81, 50.39 ± 0.17, 23.30 ± 0.36, 18.95 ± 0.37, 15.00 ± 0.16, 11.81 ± 0.26]

- table: 5
  settings: {participation: 0.05, partition.alpha: 0.5}
  columns: *table5
  rows:
    fedavg:     [47.76 ± 2.10, 44.43 ± 1.01, 17.69 ± 0.39, 10.89 ± 0.69, 11.17 ± 0.16,  5.13 ± 0.24]
    supcon:     [45.44 ± 0.34, 43.60 ± 0.55, 17.95 ± 0.25, 17.32 ± 0.20, 12.10 ± 0.14, 10.04 ± 0.32]
    triplet:    [51.18 ± 0.21, 46.72 ± 0.27, 20.37 ± 0.27, 16.62 ± 0.29, 14.01 ± 0.40, 11.16 ± 0.33]
    quadruplet: [57.62 ± 0.29, 51.75 ± 0.23, 18.81 ± 0.24, 16.97 ± 0.04, 14.89 ± 0.12, 11.81 ± 0.27]
    moon:       [33.94 ± 3.24, 15.09 ± 1.92,  8.33 ± 0.26,  2.13 ± 0.13, 11.14 ± 0.50,  5.11 ± 0.18]
    fedquad:    [58.21 ± 0.36, 51.86 ± 0.39, 26.47 ± 0.27, 19.23 ± 0.60, 15.25 ± 0.07, 12.20 ± 0.39]

- table: 6
  settings: {data.name: cifar10, clients: 10, partition.alpha: .inf, rounds: 5}
  columns:
    - {method.beta: 0.5, method.m1: 1.0, method.m2: 1.0}
    - {method.beta: 0.5, method.m1: 1.0, method.m2: 0.5}
    - {method.beta: 1.0, method.m1: 1.0, method.m2: 0.5}
  rows:
    fedquad:    [71.51, 72.68, 70.40]

- table: 6
  settings: {data.name: cifar10, clients: 10, partition.alpha: .inf, rounds: 5}
  columns:
    - {method.beta: 0.5, method.m1: 1.0, method.m2: 0.5}
    - {method.beta: 0.5, method.m1: 2.0, method.m2: 0.5}
    - {method.beta: 0.5, method.m1: 5.0, method.m2: 0.5}
    - {method.beta: 0.5, method.m1: 1.0, method.m2: 1.0}
  rows:
    fedquad_no_ce: [62.41, 60.99, 57.26, 56.42]
