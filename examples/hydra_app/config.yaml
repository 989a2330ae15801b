defaults:
  - parallelism: model # or data, hybrid, layerwise, auto
  - _self_

hydra:
  searchpath:
    - pkg://lightning_mp.configs

width: 1024
trainer:
  accelerator: cpu
  devices: 2
  max_epochs: 2
