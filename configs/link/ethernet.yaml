# NVLink inside a node, one 100 Gb/s Ethernet port for each node. Round, assumed figures, not measurements.
defaults:
  - _gpu
  - _self_

latency: 1e-5
bandwidth: 3e11
network_latency: 5e-5
network_bandwidth: 1.5e9
