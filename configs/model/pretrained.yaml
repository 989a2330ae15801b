# @package _global_
model:
  _target_: lightning_mp.app.pretrained.Pretrained
  name: null # on the Hugging Face hub, or a folder
  lora_rank: 0 # 0 trains all weights
  context: 128 # tokens of a sample
  prompt: null # by default the beginning of the held-out text
learning_rate: null # 5e-5, or 5e-4 with LoRA
data:
  batch_size: 8
trainer:
  max_steps: 200
  gradient_clip_val: 1.0
