"""How a stored tensor is placed on the mesh: a weight, a gradient or an optimizer's state."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from torch import Tensor

from lightning_mp.comm.group import Group
from lightning_mp.comm.mesh import Mesh
from lightning_mp.params.placement import is_data_sharded, split_by_axis
from lightning_mp.tensor.cut import Cut
from lightning_mp.tensor.placement import Replicate, Shard
from lightning_mp.tensor.sharded import full_tensor, local_tensor, sharding_of


@dataclass(frozen=True)
class Owned:
    """One rank of the axis has the value, and the others have nothing."""

    rank: int


class Chunking(NamedTuple):
    """A saved tensor's chunks: chunk `i` runs from `edges[i]` to `edges[i + 1]`, and rank `writers[i]` saves it."""

    axis: int
    edges: list[int]
    writers: list[int]


@dataclass(frozen=True)
class Layout:
    """A placement along each axis of the mesh. It decides which ranks reduce a gradient and save each shard."""

    mesh: Mesh
    model: Replicate | Shard
    data: Replicate | Shard | Owned  # A `Shard` here splits the tensor-parallel shard further.
    stored: Shard | None = None  # both placements, as one

    @classmethod
    def of(cls, tensor: Tensor, mesh: Mesh) -> "Layout":
        """Returns the tensor's layout. One that is sharded on another mesh counts as replicated, and is gathered."""
        sharding = sharding_of(tensor)
        if sharding is not None and sharding.group is mesh.model:
            return cls(mesh, sharding, Replicate(mesh.data), sharding)
        if sharding is not None and sharding.group.of_mesh is mesh.model.of_mesh and is_data_sharded(tensor):
            in_replica, over_replicas = split_by_axis(sharding)
            return cls(mesh, in_replica or Replicate(mesh.model), over_replicas or Replicate(mesh.data), sharding)
        if sharding is not None and sharding.group is mesh.world:  # It may come from `over_world`.
            cut, size = sharding.cut, mesh.model.size
            if len(replicas := np.unique(cut.pattern // size)) == 1:
                within = Cut(cut.pattern % size, size, cut.block, cut.tiles)
                return cls(mesh, Shard(mesh.model, sharding.axis, within), Owned(int(replicas[0])), sharding)
        return cls(mesh, Replicate(mesh.model), Replicate(mesh.data))

    def over_world(self, length: int) -> Shard:
        """Returns an `Owned` layout as a shard over all ranks, so that all can use it. `length` is `shape[0]`."""
        assert isinstance(self.data, Owned)
        world, first = self.mesh.world, self.data.rank * self.mesh.model.size
        if isinstance(self.model, Replicate):
            return Shard(world, 0, Cut([first], world.size, length))
        _, axis, cut = self.model
        return Shard(world, axis, Cut(cut.pattern + first, world.size, cut.block, cut.tiles))

    def reduction_group(self, replicas: Group) -> Group | None:
        """Returns the ranks that hold the same shard, and whose gradients of it may differ.

        `replicas` are the ranks with other samples than this one. On accelerators all ranks may differ, since kernels
        there need not be deterministic, and the copies of a weight would drift apart.
        """
        if isinstance(self.data, Shard):  # The weight store has already averaged the gradient over the replicas.
            return self.mesh.model if isinstance(self.model, Replicate) else None
        if isinstance(self.model, Shard):
            return self.mesh.data
        return replicas if self.mesh.is_deterministic else self.mesh.world

    @property
    def is_saved_by_this_group(self) -> bool:
        """Whether this rank is in the first of the groups that each hold a copy of the tensor."""
        mesh = self.mesh
        is_first_copy = mesh.data.rank == 0 or not isinstance(self.data, Replicate)
        return is_first_copy and (self.stored is None or self.stored.group is not mesh.data or mesh.model.rank == 0)

    def chunks(self, tensor: Tensor) -> list[tuple[tuple[int, ...], Tensor]]:
        """Returns the offsets and values that this rank saves. Over all ranks, each element is in one chunk."""
        if self.stored is None:
            value = full_tensor(tensor, "a checkpoint").detach()
            return [((0,) * value.ndim, value)] if self.mesh.world.rank == 0 else []
        group, axis, cut = self.stored
        ranges = cut.ranges_of(group.rank)
        if not ranges or not self.is_saved_by_this_group:
            return []
        parts = local_tensor(tensor).detach().split([stop - start for start, stop in ranges], axis)
        offsets = [tuple(start if each == axis else 0 for each in range(tensor.ndim)) for start, _ in ranges]
        return list(zip(offsets, parts))

    def chunking(self, shape: Sequence[int]) -> Chunking:
        """Describes what `chunks` returns on all ranks. Tensors that are sharded alike get the same object."""
        if self.stored is None:
            return _chunking(0, Cut([0], 1, shape[0] if shape else 1), 1)
        group, axis, cut = self.stored
        return _chunking(axis, cut, self.mesh.model.size if group is self.mesh.data else 1)


@lru_cache(maxsize=4096)
def _chunking(axis: int, cut: Cut, stride: int) -> Chunking:
    """`stride` is the distance in the world between neighbours in the cut's group."""
    edges, owners = cut.runs
    return Chunking(axis, edges.tolist(), (owners * stride).tolist())
