"""Sharded layers that take and return this rank's samples. A slice's gradient is the mean over the ranks' losses."""

import math

import torch.nn.functional as F
from torch import Tensor

from lightning_mp.comm.group import Group
from lightning_mp.tensor import cut as cuts
from lightning_mp.tensor.placement import Copied, Partial, Shard
from lightning_mp.tensor.redistribute import redistribute, with_mean_gradient
from lightning_mp.tensor.rules.dense import Dense, Lookup
from lightning_mp.tensor.sharded import ShardedTensor, full_tensor, local_tensor, sharding_of


def column(step: Dense, weight: ShardedTensor) -> Tensor:
    (group, _, cut), name = weight.sharding, weight.label
    x, samples = _rows(full_tensor(step.x, name), group, name)
    has_own_bias = sharding_of(step.bias) == Shard(group, 0, cut)  # any other is added at the end
    x = redistribute(x, samples, Copied(group), f"the input of {name}")  # (all samples, in)
    y = F.linear(x, step.as_linear(_slice(weight)), _slice(step.bias) if has_own_bias else None)
    y = redistribute(y, Shard(group, 1, cut), samples, f"the output of {name}")  # (own samples, out)
    y = y.view(*step.x.shape[:-1], cut.size)
    return y if has_own_bias else step.with_bias(y, name)


def row(step: Dense, weight: ShardedTensor) -> Tensor:
    (group, _, cut), name = weight.sharding, weight.label
    x, samples = _rows(full_tensor(step.x, name), group, name)
    x = redistribute(x, samples, Shard(group, 1, cut), f"the input of {name}")  # (all samples, this rank's in)
    y = F.linear(x, step.as_linear(_slice(weight)))
    y = redistribute(y, Partial(group), samples, f"the output of {name}")  # (own samples, out)
    return step.with_bias(y.view(*step.x.shape[:-1], y.shape[1]), name)


def lookup(step: Lookup, table: ShardedTensor) -> Tensor:
    group, tag = table.sharding.group, f"a lookup in {table.label}"
    indices, samples = _rows(full_tensor(step.indices, tag).unsqueeze(-1), group, tag)
    everyones = redistribute(indices.squeeze(1), samples, Copied(group), tag)
    y, placement = step.on_slice(everyones, _slice(table), table.sharding)
    return redistribute(y, placement, samples, tag).view(*step.indices.shape, table.shape[1])


def _rows(x: Tensor, group: Group, name: str) -> tuple[Tensor, Shard]:
    """Collective. `x` as a matrix, and its placement as a part of all ranks' rows, whose numbers may differ."""
    rows = math.prod(x.shape[:-1])
    everyones = group.gather_objects(rows, f"counting the samples for {name}")
    return x.reshape(rows, x.shape[-1]), Shard(group, 0, cuts.adjacent(*everyones))


def _slice(weight: Tensor | None) -> Tensor:
    assert isinstance(weight, ShardedTensor)
    return with_mean_gradient(local_tensor(weight), weight.sharding.group.size)
