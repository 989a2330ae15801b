"""The grid of replicas × model-parallel ranks."""

import os
import weakref
from collections.abc import Sequence
from datetime import timedelta

import torch.distributed as dist

from lightning_mp.comm import shared_memory
from lightning_mp.comm.group import Group
from lightning_mp.comm.health import Health
from lightning_mp.comm.transport import TorchDistributed, Transport

# Process groups outlive a Trainer, and so do the tensors that were sharded over them.
_grids: weakref.WeakKeyDictionary[dist.ProcessGroup, list[tuple[tuple, "Grid"]]] = weakref.WeakKeyDictionary()


class Grid:
    """`model` joins adjacent ranks that share a replica, `data` the ranks that hold the same slice, `world` all."""

    def __init__(self, serial: int, model_size: int, node: int, timeout: timedelta, use_shared_memory: bool) -> None:
        rank, size = dist.get_rank(), dist.get_world_size()
        self._timeout, self._node, self._use_shared_memory = timeout, node, use_shared_memory
        self._store = dist.PrefixStore(f"lightning_mp/{serial}", dist.distributed_c10d._get_default_store())
        self.health = Health(self._store, rank, size)
        self.notice: str | None = None  # why ranks of one host do not use shared memory
        self.model = self._join("model", [range(r, r + model_size) for r in range(0, size, model_size)])
        self.data = self._join("data", [range(r, size, model_size) for r in range(model_size)])
        if self.model.size == size or self.data.size == size:
            self.world = self.model if self.model.size == size else self.data
        else:
            self.world = self._join("world", [range(size)], within=(self.model, self.data))

    @classmethod
    def shared(cls, model_size: int, node: int, timeout: timedelta, use_shared_memory: bool) -> "Grid":
        """The grid that an earlier Trainer of this process built with these settings, or a new one."""
        assert dist.group.WORLD is not None
        grids, key = _grids.setdefault(dist.group.WORLD, []), (model_size, node, timeout, use_shared_memory)
        for settings, grid in grids:
            if settings == key and not grid.health.broken:
                return grid
        grids.append((key, cls(len(grids), *key)))
        return grids[-1][1]

    def _join(self, name: str, partition: Sequence[range], within: Sequence[Group] = ()) -> Group:
        members = next(ranks for ranks in partition if dist.get_rank() in ranks)
        rank = members.index(dist.get_rank())
        if len(members) == 1:
            return Group(0, 1, self.health)

        def new_group(backend: str | None) -> dist.ProcessGroup:
            groups = [dist.new_group(list(ranks), self._timeout, backend) for ranks in partition]
            return groups[partition.index(members)]

        store = dist.PrefixStore(f"{name}/{members[0]}", self._store)
        process_group = new_group(None)
        host: Transport
        if dist.get_backend() in ("gloo", "fake"):
            host = device = TorchDistributed(process_group, self.health, store)
        else:  # a visit to the store for each exchange would hold the devices up
            host = TorchDistributed(new_group("gloo"), self.health, store)
            device = TorchDistributed(process_group, self.health, None)
        if self._use_shared_memory:
            host = self._attach(Group(rank, len(members), self.health, host=host), members) or host
        return Group(rank, len(members), self.health, process_group, host, device, within)

    def _attach(self, group: Group, members: range) -> Transport | None:
        """Shared memory for the group, if all of its ranks can have it."""
        what = "setting up shared memory"
        if len(set(group.gather_objects(self._node, what))) > 1:
            return None
        path, transport, problem = None, None, shared_memory.unsupported()
        try:
            if group.rank == 0 and not problem:
                try:
                    path = shared_memory.create_segment(group.size)
                except OSError as error:
                    problem = f"{shared_memory.FOLDER}: {error.strerror}"
            name = group.broadcast_object(path, 0, what)
            if name and not problem:
                try:
                    seconds = self._timeout.total_seconds()
                    transport = shared_memory.SharedMemory(name, group.rank, members, self.health, seconds)
                except OSError as error:
                    problem = f"{shared_memory.FOLDER}: {error.strerror}"
            problem = next(filter(None, group.gather_objects(problem, what)), None)
        finally:
            if path:
                os.unlink(path)
        self.notice = self.notice or problem
        return None if problem else transport
