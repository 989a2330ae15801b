# The fastest mesh that fits in memory.
defaults:
  - model
  - _self_

model_parallel_size: auto
