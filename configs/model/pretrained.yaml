# @package _global_
model:
  _target_: lightning_mp.app.pretrained.Pretrained
  name: ${built_in:null} # on the Hugging Face hub, or a folder
  lora_rank: ${built_in:0} # 0 trains all weights
  context: ${built_in:128} # tokens of a sample
  prompt: ${built_in:null} # by default the beginning of the held-out text
learning_rate: ${built_in:null} # 5e-5, or 5e-4 with LoRA
data:
  batch_size: ${built_in:8}
trainer:
  max_steps: ${built_in:200}
  gradient_clip_val: 1.0
