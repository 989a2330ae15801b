# PCIe inside a node, 100 Gb/s Ethernet between nodes. Round, assumed figures, not measurements.
defaults:
  - _gpu
  - _self_

latency: 2e-5
bandwidth: 2e10
network_latency: 5e-5
network_bandwidth: 1.5e9
