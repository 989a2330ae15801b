"""Code that was written for DDP takes every process for a replica. Where ranks share one, it gets a warning."""

import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import torch.distributed as dist

from lightning_mp._compat.distributed import around_collectives
from lightning_mp._compat.notices import rank_zero_warn
from lightning_mp._compat.patches import Patches
from lightning_mp.comm import places
from lightning_mp.comm.mesh import Mesh

_MEAN_THE_SAME = ("barrier", "monitored_barrier", "broadcast")  # whether or not ranks share their samples


class Habits:
    """It warns once of each."""

    def __init__(self) -> None:
        self._read_at: str | None = None
        self._told: set[str] = set()

    def note_world_size(self, reader: FrameType) -> bool:
        """Returns whether this is the first time that the user's code reads it."""
        if reader.f_code.co_name == "world_size" and reader.f_back is not None:  # the Trainer's own property
            reader = reader.f_back
        if self._read_at is not None or not places.is_users(reader):
            return False
        self._read_at = places.place_of(reader)
        return True

    def warn_of_world_size(self, processes: int, replicas: int) -> None:
        if self._read_at is not None and replicas < processes:
            self._warn(
                "world_size",
                f"{self._read_at} reads `world_size`, which counts all {processes} processes. But they work on "
                f"{replicas} different {'batch' if replicas == 1 else 'batches'} at a time, since ranks share a "
                "replica. To divide a batch or the data, or to scale a learning rate, use "
                "`trainer.strategy.data_parallel_size`, and `data_parallel_rank` in place of the global rank.",
            )

    def watch_collectives(self, patches: Patches, shared_mesh: Callable[[], Mesh | None]) -> None:
        """`shared_mesh()` gives the mesh, once its ranks are known to share their samples."""
        around_collectives(patches, partial(self._collective, shared_mesh))

    def _collective(
        self, shared_mesh: Callable, run: Callable, name: str, group: dist.ProcessGroup, *args: Any, **kwargs: Any
    ) -> Any:
        mesh = None if name in _MEAN_THE_SAME or "collective" in self._told else shared_mesh()
        if mesh is not None and group.size() == mesh.world.size and group not in mesh.process_groups:
            caller = sys._getframe(2)
            while places.package_of(caller) in ("torch", "lightning_mp") and caller.f_back is not None:
                caller = caller.f_back
            if places.is_users(caller):
                self._warn(
                    "collective",
                    f"{places.place_of(caller)} runs a collective ({name}) over all {mesh.world.size} processes. The "
                    f"{mesh.model.size} ranks of a replica have the same samples, so each would count that often. "
                    "Pass `group=trainer.strategy.data_parallel_group`, or use `self.all_gather`. But leave it as it "
                    "is if it sums up a loop of your own, which has given each process other samples.",
                )
        return run(group, *args, **kwargs)

    def _warn(self, habit: str, message: str) -> None:
        if habit not in self._told:
            self._told.add(habit)
            rank_zero_warn(message)
