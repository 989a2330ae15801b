"""Lookups in a sharded table."""

from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from lightning_mp.tensor import joint_sums, sparse
from lightning_mp.tensor.descriptions import Call, rule
from lightning_mp.tensor.placement import Copied, Partial, Replicate, Shard
from lightning_mp.tensor.redistribute import redistribute, tracked
from lightning_mp.tensor.sharded import ShardedParameter, ShardedTensor, full_tensor, reject_tracing, to_local, wrap


@dataclass(slots=True)
class Lookup:
    """A lookup of rows in a table (entries, features)."""

    indices: Tensor
    table: Tensor
    padding: int | None

    def run(self) -> Any:
        table = self.table
        if not isinstance(table, ShardedTensor) or not table.sharding.cut.complete:
            return NotImplemented
        tag = f"a lookup in {table.label}"
        y, placement = self.on_shard(full_tensor(self.indices, tag), table.local, table.sharding)
        if isinstance(placement, Shard):
            return _features(y, table, tag)
        return redistribute(y, placement, Replicate(placement.group), tag, overwrite=True)

    def on_shard(self, indices: Tensor, local: Tensor, sharding: Shard) -> tuple[Tensor, Shard | Partial]:
        """Returns the local result and its placement, which is `Partial` for a table that is sharded by entries."""
        (group, axis, cut), padding = sharding, self.padding
        if axis == 1:
            return F.embedding(indices, local, padding), Shard(group, indices.ndim, cut)
        if padding is not None:
            padding = cut.position(padding, group.rank) if cut.owner(padding) == group.rank else None
        positions = cut.positions(indices, group.rank)
        y = F.embedding(positions.clamp(min=0), local, padding)
        return y.masked_fill((positions < 0).unsqueeze(-1), 0), Partial(group)


@dataclass(slots=True)
class LookupByFeatures:
    """A lookup that needs a table sharded by features: it pools or counts rows, or gives them a sparse gradient."""

    call: Call
    table: Tensor
    is_sparse: bool

    def run(self) -> Any:
        table = self.table
        if not isinstance(table, ShardedTensor) or table.sharding.axis != 1 or not table.sharding.cut.complete:
            return NotImplemented
        if self.is_sparse and tracked(table):
            reject_tracing("a lookup gives one a sparse gradient")
            if isinstance(table, ShardedParameter):
                sparse.allow(table)
            if not sparse.is_allowed(table):
                return NotImplemented
        tag, copied = f"a lookup in {table.label}", Copied(table.sharding.group)
        shards = [
            table.local if each is table else to_local(each, copied, tag, joint_sums.in_bucket)
            for each in self.call.tensors()
        ]
        return _features(self.call.on(shards), table, tag)


def _features(y: Tensor, table: ShardedTensor, tag: str) -> Tensor:
    """Returns the result of a lookup, given this rank's features of it."""
    features = table.sharding._replace(axis=y.ndim - 1)
    if table.gathers_output:
        return redistribute(y, features, Replicate(features.group), tag)
    return wrap(y, features, label=f"the output of {table.label}")


@rule("embedding")
def _embedding(
    call: Call,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Lookup | LookupByFeatures | None:
    if call.func is not F.embedding or max_norm is not None or weight.ndim != 2:
        return None
    if scale_grad_by_freq or sparse:
        return LookupByFeatures(call, weight, sparse)
    return Lookup(input, weight, None if padding_idx is None else range(weight.shape[0])[padding_idx])


@rule("embedding_bag")
def _bag(
    call: Call, input: Tensor, weight: Tensor, *, max_norm: float | None, sparse: bool, **options: Any
) -> LookupByFeatures | None:
    fits = call.func is F.embedding_bag and max_norm is None and weight.ndim == 2 and weight.is_floating_point()
    return LookupByFeatures(call, weight, sparse) if fits else None


@dataclass(slots=True)
class SparseMask:
    """`sparse_mask`, with which optimizers read those rows of their state that a sparse gradient has."""

    x: Tensor
    mask: Tensor

    def run(self) -> Any:
        x = self.x
        if not isinstance(x, ShardedTensor) or tracked(x) or x.sharding.axis < self.mask.sparse_dim():
            return NotImplemented
        own = x.local.sparse_mask(x.sharding.take(self.mask).coalesce())
        return sparse.gathered(own, x.sharding, f"sparse_mask of {x.label}")


@rule("sparse_mask")
def _sparse_mask(call: Call, x: Tensor, mask: Tensor) -> SparseMask | None:
    return SparseMask(x, mask) if mask.is_sparse and mask.is_coalesced() and mask.shape == x.shape else None
