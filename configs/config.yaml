defaults:
  - _self_
  - parallelism: model
  - model: mlp
  - link: measured

# ${built_in:x} is x. It marks a default of the built-in models, which is not passed to a module of your own.
action: fit # fit, test or plan
seed: 0
ckpt_path: null # fit resumes from it, and test tests it
trust_ckpt: false # true also loads one with arbitrary objects, as among a module's hyperparameters
learning_rate: ${built_in:0.002}

data:
  _target_: null # a LightningDataModule, for a LightningModule of your own
  path: ${built_in:null} # a text file, a folder of them, or JSON Lines; by default Python's own manual
  batch_size: ${built_in:128} # over all replicas

trainer: # any other argument of lightning.Trainer can be added, as in +trainer.gradient_clip_val=1
  accelerator: auto
  devices: auto # the GPUs present, or else two processes (four for parallelism=hybrid)
  num_nodes: 1
  max_steps: ${built_in:2000}
  precision: 32-true
  enable_progress_bar: true

report: # of action=plan; names of files in the run's folder, or null
  json: plan.json
  picture: null

hydra:
  callbacks:
    one_folder: # for all processes of a job, and again after a restart
      _target_: lightning_mp.app.start.OneFolder
  job:
    name: lightning-mp
  help:
    app_name: lightning-mp
    template: |
      lightning-mp trains a model on several devices, which share its layers, its batches or both.

      Usage: lightning-mp [--multirun] [key=value ...]

      Actions
        action=fit    train, test and save (the default); ckpt_path=<file> resumes
        action=test   test the checkpoint at ckpt_path, or a pretrained model as it is
        action=plan   predict the time and memory of each way to use the devices, and train nothing

      Groups
        model=        mlp (the default) or gpt, which predict a text's next byte; pretrained, from Hugging Face
        parallelism=  model (the default), data, fsdp, hybrid, layerwise, context or auto
        link=         for action=plan: measured (the default), pcie, nvlink, infiniband or ethernet

      Common keys
        data.path         a text file, a folder of them, or JSON Lines with a "text" field
        data.batch_size   over all replicas; a LightningDataModule of your own takes it for one
        trainer.devices, trainer.max_steps, learning_rate, seed
        A key that is not in the config yet takes a plus, as in +trainer.accumulate_grad_batches=4.

      Examples
        lightning-mp parallelism=hybrid
        lightning-mp model=pretrained model.name=distilbert/distilgpt2 model.lora_rank=8 data.path=my.txt
        lightning-mp model._target_=my.Module data._target_=my.Data +model.width=1024 +trainer.max_epochs=3
        lightning-mp --multirun parallelism=model,data
        lightning-mp action=plan model=gpt link=nvlink trainer.devices=8

      A run's results are in outputs/<date>/<time>. --cfg job shows all keys, and --hydra-help Hydra's own flags.
