# Data parallelism: every device is a replica.
defaults:
  - model
  - _self_

model_parallel_size: 1
