# @package _global_
model:
  _target_: lightning_mp.app.networks.GPT
  context: ${built_in:64}
  width: ${built_in:256}
  depth: ${built_in:4}
  heads: ${built_in:8}
learning_rate: ${built_in:0.001}
data:
  batch_size: ${built_in:16}
trainer:
  max_steps: ${built_in:300}
