# The options that are chosen unless you say otherwise. `fedquad train --help` lists the settings,
# which fedquad_flwr/config/schema.py defines.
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

      ${settings_help:}

      `fedquad train --hydra-help` lists Hydra's own flags.
