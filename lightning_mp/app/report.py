"""`action=plan`: compares the meshes and trains nothing."""

import shlex
from collections.abc import Sequence

from lightning_mp.advice.advise import advise
from lightning_mp.advice.mesh_shape import MESH_ARGUMENTS
from lightning_mp.app.job import Job

_PLAN_KEYS = ("action", "link", "report")
_MESH_KEYS = (*(f"parallelism.{name}" for name in MESH_ARGUMENTS), "trainer.num_nodes")


def run(job: Job, overrides: Sequence[str]) -> None:
    """Prints the comparison and the command for the best mesh, and writes the reports."""
    config, settings = job.config, job.strategy()._config
    advice = advise(
        *job.task.module_and_batch(),
        devices=job.devices * job.nodes,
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
    best = advice.overrides + ["parallelism.shard_weights=true"] * ("parallelism=fsdp" in overrides)
    replaced = {*map(_key_of, best), *_MESH_KEYS}
    kept = [
        each for each in overrides if _key_of(each) not in replaced and _key_of(each).split(".")[0] not in _PLAN_KEYS
    ]
    print(f"  lightning-mp {shlex.join([*kept, *best])}")
    if job.task.global_batch is None and (replicas := advice.best.layout.parts) > 1:
        print(f"Your loader's batch counts as the global one here. Divide it by the {replicas} replicas.")
    for name, write in ((config["report"]["json"], advice.write_json), (config["report"]["picture"], advice.plot)):
        if name:
            write(job.folder / name)
            print(f"Wrote {job.folder / name}")


def _key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")
