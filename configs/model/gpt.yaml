# @package _global_
model:
  _target_: lightning_mp.app.networks.GPT
  context: 64
  width: 256
  depth: 4
  heads: 8
learning_rate: 0.001
data:
  batch_size: 16
trainer:
  max_steps: 300
