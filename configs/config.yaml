defaults:
  - _self_
  - parallelism: model
  - model: mlp
  - link: measured

action: fit # fit, test or plan
seed: 0
ckpt_path: null # fit resumes from it, and test needs it
learning_rate: 0.002

data:
  path: null # any file; by default Python's own manual
  batch_size: 128 # over all replicas

trainer: # any other argument of lightning.Trainer can be added, as in +trainer.gradient_clip_val=1
  accelerator: auto
  devices: auto # the GPUs present, or else two processes (four for parallelism=hybrid)
  num_nodes: 1
  max_steps: 2000
  precision: 32-true
  enable_progress_bar: true

report: # of action=plan; names of files in the run's folder, or null
  json: plan.json
  picture: null

hydra:
  job:
    name: lightning-mp
