"""A `BasePredictionWriter` writes on each replica's first rank only, so it must not wait for the other ranks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Trainer

from lightning_mp._compat.distributed import around_collectives
from lightning_mp._compat.patches import Patches
from lightning_mp._compat.trainer.namespaces import namespace_of
from lightning_mp.comm.mesh import Mesh


def write_once(patches: Patches, trainer: Trainer, mesh: Mesh) -> None:
    """Makes only each replica's first rank write, for runs in which its ranks have the same predictions."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, namespace_of(trainer).BasePredictionWriter):
            for name in ("write_on_batch_end", "write_on_epoch_end"):
                patches.wrap(callback, name, lambda write: partial(_among_writers, trainer, mesh, write))


def _among_writers(trainer: Trainer, mesh: Mesh, write: Callable, *args: Any, **kwargs: Any) -> None:
    """Runs `write` as if the writers were the only ranks, so that one of them can find the files of all."""
    if mesh.model.rank > 0:
        return
    writers, strategy = mesh.data, trainer.strategy

    def barrier(*_: Any, **__: Any) -> None:
        writers.barrier("a barrier in a prediction writer")

    def broadcast(obj: Any, src: int = 0) -> Any:
        return writers.broadcast_object(obj, src, "strategy.broadcast in a prediction writer")

    def collective(run: Callable, name: str, group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        if group.size() < mesh.world.size or group in mesh.process_groups:
            return run(group, *args, **kwargs)
        if name != "barrier":
            mesh.health.fail(
                f"A prediction writer runs a collective ({name}) over all processes, but only the first rank of each "
                "replica writes. Pass `group=trainer.strategy.data_parallel_group`, whose size is "
                "`trainer.strategy.data_parallel_size`."
            )
        return run(mesh.users_groups["data"], *args, **kwargs)

    with Patches() as patches:
        patches.set(type(trainer), "world_size", writers.size)
        patches.set(type(trainer), "global_rank", writers.rank)
        patches.set(strategy, "barrier", barrier)
        patches.set(strategy, "broadcast", broadcast)
        # This patch must be outside the gate's, which would wait for the ranks that do not write.
        around_collectives(patches, collective)
        write(*args, **kwargs)
