# FSDP: the replicas shard the weights, their gradients and the optimizer's state.
defaults:
  - data
  - _self_

shard_weights: true
