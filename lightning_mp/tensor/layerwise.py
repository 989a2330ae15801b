"""Sharded layers for ranks that each have their own samples.

A layer takes this rank's samples and returns this rank's samples. In between it works on the samples of the whole
group, so its weights never travel. A slice's gradient is the mean over the group, as DDP would give.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from lightning_mp.comm.group import Group
from lightning_mp.comm.transports.base import Counts
from lightning_mp.tensor.collectives import Shard, direct, tracked


class _AllToAll(Function):
    """Forward: each rank sends each a part. Backward: the parts' gradients go back."""

    @staticmethod
    def forward(ctx: Any, flat: Tensor, group: Group, counts: Counts, tag: str) -> Tensor:
        ctx.route = (group, list(zip(*counts)), f"gradient of {tag}")
        return group.all_to_all(flat.detach(), counts, tag)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _all_to_all(grad, *ctx.route), None, None, None


class _AllGather(Function):
    """Forward: every rank gets every rank's elements. Backward: each sums all ranks' gradients of its own."""

    @staticmethod
    def forward(ctx: Any, flat: Tensor, group: Group, counts: Sequence[int], tag: str) -> Tensor:
        ctx.route = (group, counts, f"gradient of {tag}")
        return group.all_gather(flat.detach(), counts, tag)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _sum_own(grad, *ctx.route), None, None, None


class _Mean(Function):
    """Forward: nothing. Backward: divide the sum over the ranks' losses by their number."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, ranks: int) -> Tensor:
        ctx.ranks = ranks
        return local.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        # The gradient comes fresh from the one operation that used the weight, and is as large as the weight.
        return grad / ctx.ranks if torch.is_grad_enabled() else grad.div_(ctx.ranks), None


_all_to_all, _all_gather, _mean = map(direct, (_AllToAll, _AllGather, _Mean))


def _sum_own(flat: Tensor, group: Group, counts: Sequence[int], tag: str) -> Tensor:
    return _all_to_all(flat, group, [counts] * group.size, tag).view(group.size, counts[group.rank]).sum(0)


def _averaged(local: Tensor, group: Group) -> Tensor:
    return _mean(local, group.size) if tracked(local) else local


def _join(parts: Sequence[Tensor], sharding: Shard, axis: int) -> Tensor:
    """The ranks' parts in the whole tensor's order."""
    joined, cut = torch.cat(list(parts), axis), sharding.cut
    if cut.in_order:
        return joined
    return joined.index_select(axis, torch.from_numpy(cut.owners.argsort(kind="stable").argsort()).to(joined.device))


def gather_weight(local: Tensor, sharding: Shard, tag: str, order: Sequence[int] | None) -> Tensor:
    """For any other use of a weight than as a layer's: each rank's loss uses the whole in its own way."""
    group = sharding.group
    shapes = [sharding.shape_of(local.shape, rank) for rank in range(group.size)]
    counts = [math.prod(shape) for shape in shapes]
    parts = _all_gather(_averaged(local, group).reshape(-1), group, counts, tag).split(counts)
    whole = _join([part.view(shape) for part, shape in zip(parts, shapes)], sharding, sharding.axis)
    if order is None:
        return whole
    return torch.empty_permuted(whole.shape, tuple(order), dtype=whole.dtype, device=whole.device).copy_(whole)


def _rows(count: int, group: Group, tag: str) -> list[int]:
    return group.gather_objects(count, f"counting the samples for {tag}")


def _everyones(x: Tensor, rows: list[int], group: Group, tag: str) -> Tensor:
    """(own rows, width) -> (all rows, width)"""
    return _all_gather(x.reshape(-1), group, [n * x.shape[1] for n in rows], tag).view(sum(rows), x.shape[1])


def _own_features(y: Tensor, rows: list[int], sharding: Shard, tag: str) -> Tensor:
    """(all rows, this rank's features) -> (own rows, all features)"""
    group, _, cut = sharding
    mine = rows[group.rank]
    flat = _all_to_all(y.reshape(-1), group, [[n * width for n in rows] for width in cut.counts], tag)
    parts = flat.split([mine * width for width in cut.counts])
    return _join([part.view(mine, width) for part, width in zip(parts, cut.counts)], sharding, 1)


def _own_sum(y: Tensor, rows: list[int], group: Group, tag: str) -> Tensor:
    """(all rows, width), partial -> (own rows, width)"""
    return _sum_own(y.reshape(-1), group, [n * y.shape[1] for n in rows], tag).view(rows[group.rank], y.shape[1])


def column(x: Tensor, weight: Tensor, bias: Tensor | None, sharding: Shard, tag: str) -> Tensor:
    """`weight` and `bias` are this rank's parts, the weight as (out, in)."""
    group, own = sharding.group, x.reshape(-1, x.shape[-1])
    rows = _rows(len(own), group, tag)
    bias = None if bias is None else _averaged(bias, group)
    y = F.linear(_everyones(own, rows, group, tag), _averaged(weight, group), bias)
    return _own_features(y, rows, sharding, tag).view(*x.shape[:-1], sharding.cut.size)


def row(x: Tensor, weight: Tensor, sharding: Shard, tag: str) -> Tensor:
    group, _, cut = sharding
    own = x.reshape(-1, x.shape[-1])
    rows = _rows(len(own), group, tag)
    flat = torch.cat([cut.take(own, 1, rank).reshape(-1) for rank in range(group.size)])
    mine = _all_to_all(flat, group, [[n * width for width in cut.counts] for n in rows], tag)
    y = F.linear(mine.view(sum(rows), cut.counts[group.rank]), _averaged(weight, group))
    return _own_sum(y, rows, group, tag).to(y.dtype).view(*x.shape[:-1], len(weight))


def lookup(indices: Tensor, table: Tensor, sharding: Shard, embed: Any, tag: str) -> Tensor:
    """`embed(indices, table)` gives this rank's features, or its term of the sum if the table is cut by entries."""
    group, own = sharding.group, indices.reshape(-1, 1)
    rows = _rows(len(own), group, tag)
    y = embed(_everyones(own, rows, group, tag).view(-1), _averaged(table, group))
    y = _own_sum(y, rows, group, tag).to(y.dtype) if sharding.axis == 0 else _own_features(y, rows, sharding, tag)
    return y.view(*indices.shape, y.shape[1])
