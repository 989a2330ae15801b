# NVLink between all devices, as within one switched domain. Round, assumed figures, not measurements.
defaults:
  - _gpu
  - _self_

latency: 1e-5
bandwidth: 3e11
network_latency: 1e-5
network_bandwidth: 3e11
