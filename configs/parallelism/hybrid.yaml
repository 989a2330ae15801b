# Replicas of two devices each.
defaults:
  - model
  - _self_

model_parallel_size: 2
