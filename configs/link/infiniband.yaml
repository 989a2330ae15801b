# NVLink inside a node, a 400 Gb/s InfiniBand port for each device between nodes. Round, assumed figures, not measurements.
defaults:
  - _gpu
  - _self_

latency: 1e-5
bandwidth: 3e11
network_latency: 2e-5
network_bandwidth: 4e10
