# Context parallelism: the devices of a node split each sample along its long axis.
defaults:
  - model
  - _self_

context_parallel: true
