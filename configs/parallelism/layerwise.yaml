# Every device has its own samples, and the wide layers are sharded.
defaults:
  - model
  - _self_

layerwise: true
