"""`action=plan`: compares the meshes and trains nothing."""

import torch

from lightning_mp.advice.advise import advise
from lightning_mp.app.job import Job


def run(job: Job) -> None:
    config, settings = job.config, job.strategy()._config
    with torch.device("meta"):
        module = job.module()
    windows = job.text().training
    advice = advise(
        module,
        windows[torch.arange(config["data"]["batch_size"]) % len(windows)].long(),
        devices=job.devices * config["trainer"]["num_nodes"],
        link=config["link"] or None,
        precision=config["trainer"]["precision"],
        plan=settings.plan,
        min_shard_size=settings.min_shard_size,
        shared_memory=settings.shared_memory,
        shard_optimizer=settings.shard_optimizer,
        shard_weights=settings.shard_weights,
        sequence_parallel=settings.sequence_parallel,
        activation_checkpointing=settings.activation_checkpointing,
    )
    print(advice)
    for name, write in ((config["report"]["json"], advice.write_json), (config["report"]["picture"], advice.plot)):
        if name:
            write(job.folder / name)
            print(f"Wrote {job.folder / name}")
