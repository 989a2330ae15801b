"""Placements along both axes of the mesh. Under FSDP each tensor-parallel shard is sharded again, over the replicas."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from lightning_mp.comm.group import Group
from lightning_mp.comm.mesh import Mesh
from lightning_mp.tensor import cut as cuts
from lightning_mp.tensor.cut import Cut
from lightning_mp.tensor.placement import Shard
from lightning_mp.tensor.sharded import SHARDED_TYPES, ReplicatedView, ShardedTensor, sharding_of


def first_long_axis(shape: Sequence[int], group: Group) -> Shard | None:
    """Returns even shards along the first axis that has an index for each rank, if there is one."""
    axis = next((axis for axis, size in enumerate(shape) if size >= group.size), None)
    return None if axis is None else Shard(group, axis, cuts.even(shape[axis], group.size))


def fsdp_placement(in_replica: Shard | None, shape: Sequence[int], mesh: Mesh) -> Shard | None:
    """Returns the FSDP placement for a tensor-parallel one. Returns `in_replica` itself if a shard would be empty."""
    replicas = mesh.data.size
    if in_replica is None:
        return first_long_axis(shape, mesh.data)
    if min(in_replica.cut.counts) < replicas:
        return in_replica
    return Shard(mesh.world, in_replica.axis, _subdivided(in_replica.cut, replicas))


@lru_cache(maxsize=256)
def _subdivided(cut: Cut, replicas: int) -> Cut:
    ranks, owners = cut.owners, cut.owners
    for rank, count in enumerate(cut.counts):
        owners[ranks == rank] += cuts.even(count, replicas).owners * cut.ranks
    return Cut(owners, cut.ranks * replicas)


def split_by_axis(stored: Shard) -> tuple[Shard | None, Shard | None]:
    """Splits a placement into the tensor-parallel one, and that of this rank's shard of it over the replicas."""
    mesh = stored.group.of_mesh.mesh()
    if stored.group is mesh.model:
        return stored, None
    if stored.group is mesh.data:
        return None, stored
    model_cut, data_cut = _split_cut(stored.cut, mesh.model.size, mesh.model.rank)
    return Shard(mesh.model, stored.axis, model_cut), Shard(mesh.data, stored.axis, data_cut)


@lru_cache(maxsize=256)
def _split_cut(cut: Cut, ranks: int, rank: int) -> tuple[Cut, Cut]:
    replicas, within = np.divmod(cut.pattern, ranks)
    data_cut = Cut(replicas[within == rank], cut.ranks // ranks, cut.block, cut.tiles)
    return Cut(within, ranks, cut.block, cut.tiles), data_cut


def cut_in_replica(tensor: Any) -> Shard | None:
    """Returns the tensor's placement within its tensor-parallel group, which ignores FSDP."""
    return split_by_axis(tensor.sharding)[0] if is_data_sharded(tensor) else sharding_of(tensor)


def is_data_sharded(tensor: Any) -> bool:
    """Returns whether the tensor is a `Shard` along the data axis, as under FSDP. ZeRO-1's state is `Owned` instead."""
    base = tensor.base if type(tensor) is ReplicatedView else tensor
    if type(base) not in SHARDED_TYPES or (fsdp := base.context.weights_mode) is None:
        return False
    return base.sharding.group is not fsdp.mesh.model


def is_tensor_parallel_only(tensor: Any) -> bool:
    """Returns whether the tensor is sharded within a replica only, so that other replicas may have other values."""
    return isinstance(tensor, (ShardedTensor, ReplicatedView)) and not is_data_sharded(tensor)
