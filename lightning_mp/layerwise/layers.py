"""Sharded layers that take and return this rank's samples. A shard's gradient is the mean over the ranks' losses."""

import math
from typing import NamedTuple

from torch import Tensor

from lightning_mp.comm.group import Group
from lightning_mp.tensor import cut as cuts
from lightning_mp.tensor import products
from lightning_mp.tensor.placement import Copied, Partial, Shard
from lightning_mp.tensor.redistribute import redistribute, with_mean_gradient
from lightning_mp.tensor.rules.dense import Dense
from lightning_mp.tensor.rules.tables import Lookup
from lightning_mp.tensor.sharded import ShardedTensor, full_tensor, local_tensor, sharding_of


class Samples(NamedTuple):
    """Describes all ranks' samples as the rows of one matrix. The ranks may have different numbers of samples."""

    group: Group
    shapes: tuple[tuple[int, ...], ...]  # each rank's shape, without the last axis, which has the features
    blocks: tuple[int | None, ...]  # the checksum of the feed-forward block that each rank is in, if any

    @classmethod
    def of(cls, x: Tensor, weight: ShardedTensor, block: int | None = None) -> "Samples":
        """Collective. Exchanges the shapes of the ranks' inputs to a layer."""
        group = weight.sharding.group
        by_rank = group.gather_objects((tuple(x.shape[:-1]), block), f"counting the samples for {weight.label}")
        return cls(group, *zip(*by_rank))

    @property
    def shard(self) -> Shard:
        return Shard(self.group, 0, cuts.adjacent(*map(math.prod, self.shapes)))

    @property
    def own_shape(self) -> tuple[int, ...]:
        return self.shapes[self.group.rank]

    def distribute(self, x: Tensor, target: Shard | Copied, tag: str) -> Tensor:
        """Redistributes this rank's samples into a matrix of all ranks' samples, which is placed as `target` says."""
        return redistribute(x.reshape(math.prod(self.own_shape), x.shape[-1]), self.shard, target, tag)

    def collect(self, y: Tensor, source: Shard | Partial, tag: str) -> Tensor:
        """Redistributes a matrix of all ranks' samples so that this rank gets its own, with all their features."""
        y = redistribute(y, source, self.shard, tag)
        return y.view(*self.own_shape, y.shape[1])


def column(layer: Dense, weight: ShardedTensor, samples: Samples) -> Tensor:
    """(own samples, in) -> (own samples, out)"""
    y = samples.collect(column_product(layer, weight, samples), features_of(weight), f"the output of {weight.label}")
    return y if has_sharded_bias(layer, weight) else layer.with_bias(y, weight.label)


def column_product(layer: Dense, weight: ShardedTensor, samples: Samples) -> Tensor:
    """(own samples, in) -> (all samples, this rank's out)"""
    x = samples.distribute(full_tensor(layer.x, weight.label), Copied(samples.group), f"the input of {weight.label}")
    return _product(layer, weight, x, _local_shard(layer.bias) if has_sharded_bias(layer, weight) else None)


def row(layer: Dense, weight: ShardedTensor, samples: Samples) -> Tensor:
    """(own samples, in) -> (own samples, out)"""
    x = samples.distribute(full_tensor(layer.x, weight.label), features_of(weight), f"the input of {weight.label}")
    return row_product(layer, weight, samples, x)


def row_product(layer: Dense, weight: ShardedTensor, samples: Samples, x: Tensor) -> Tensor:
    """(all samples, this rank's in) -> (own samples, out)"""
    y = _product(layer, weight, x, None)
    return layer.with_bias(samples.collect(y, Partial(samples.group), f"the output of {weight.label}"), weight.label)


def features_of(weight: ShardedTensor) -> Shard:
    """Returns the placement of a matrix of samples whose features are sharded as the weight's are."""
    return weight.sharding._replace(axis=1)


def has_sharded_bias(layer: Dense, weight: ShardedTensor) -> bool:
    """Returns whether a column layer's bias is sharded as its weight is. Any other is added to the full output."""
    return sharding_of(layer.bias) == weight.sharding._replace(axis=0)


def lookup(layer: Lookup, table: ShardedTensor) -> Tensor:
    tag = f"a lookup in {table.label}"
    indices = full_tensor(layer.indices, tag).unsqueeze(-1)
    samples = Samples.of(indices, table)
    all_indices = samples.distribute(indices, Copied(samples.group), tag).squeeze(1)
    return samples.collect(*layer.on_shard(all_indices, _local_shard(table), table.sharding), tag)


def _product(layer: Dense, weight: ShardedTensor, x: Tensor, bias: Tensor | None) -> Tensor:
    group = weight.sharding.group
    return products.local(x, layer.as_linear(local_tensor(weight)), bias, group, losses=group.size)


def _local_shard(weight: Tensor | None) -> Tensor:
    assert isinstance(weight, ShardedTensor)
    return with_mean_gradient(local_tensor(weight), weight.sharding.group.size)
