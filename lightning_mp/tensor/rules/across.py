"""Norms, and reductions of logits, along the sharded axis. The ranks exchange a few numbers for each row."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_mp._compat.dispatch import in_fake_mode
from lightning_mp._compat.operators import weight_norm
from lightning_mp.tensor import cut as cuts
from lightning_mp.tensor.descriptions import Aligned, Call, kept, rule
from lightning_mp.tensor.placement import Partial, Replicate, Shard
from lightning_mp.tensor.redistribute import redistribute
from lightning_mp.tensor.rules.axes import along, reduction
from lightning_mp.tensor.sharded import ShardedTensor, full_tensor


def _widened(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(torch.promote_types(torch.promote_types(x.dtype, dtype), torch.float32))


def _dtype_of(call: Call, x: ShardedTensor) -> torch.dtype:
    """Returns the dtype of a call on `x` alone, which autocast may widen."""
    return call.on([x.local.new_ones((1,) * x.ndim)]).dtype


def _top(x: Tensor, dim: Any) -> Tensor:
    top = x.detach().amax(dim, keepdim=True)
    return top.masked_fill(top.isinf(), 0)


@rule("log_softmax")
def _log_softmax(call: Call, input: Tensor, dim: int, dtype: Any = None, *, _stacklevel: int = 0) -> Aligned:
    def across(x: ShardedTensor) -> Tensor:
        wide = _widened(x if dtype is None else x.to(dtype), result_dtype := _dtype_of(call, x))
        shifted = wide - _top(wide, dim)
        return (shifted - shifted.exp().sum(dim, keepdim=True).log()).to(result_dtype).contiguous()

    return replace(along(call, input, [dim]), across=across if input.is_floating_point() else None, keeps_shards=True)


@rule("logsumexp")
def _logsumexp(call: Call, input: Tensor, dim: Any, keepdim: bool = False) -> Aligned:
    def across(x: ShardedTensor) -> Tensor:
        wide = _widened(x, dtype := _dtype_of(call, x))
        total = ((wide - (top := _top(wide, dim))).exp().sum(dim, keepdim=True).log() + top).to(dtype)
        return total if keepdim else total.squeeze(dim)

    described = reduction(call, input, dim, keepdim)
    return replace(described, across=across, is_loss=True) if input.is_floating_point() and dim != () else described


@rule("argmax")
def _argmax(call: Call, input: Tensor, dim: int | None = None, keepdim: bool = False) -> Aligned:
    def across(x: ShardedTensor) -> Any:
        if in_fake_mode():  # The table of this rank's indices would be a large constant of the graph.
            return NotImplemented
        indices = first_largest(*x.local.detach().max(x.sharding.axis), x.sharding)
        return indices.unsqueeze(x.sharding.axis) if keepdim else indices

    is_usual = dim is not None and input.is_floating_point()
    return replace(reduction(call, input, dim, keepdim), across=across if is_usual else None)


def of_all_ranks(own: Tensor, shard: Shard, tag: str) -> Tensor:
    """Stacks each rank's tensor along a new first axis."""
    group = shard.group
    return redistribute(own[None], Shard(group, 0, cuts.even(group.size, group.size)), Replicate(group), tag)


def first_largest(tops: Tensor, positions: Tensor, shard: Shard) -> Tensor:
    """Returns the argmax, given each shard's. Of equal values the first wins, and a NaN beats all others."""
    own = torch.from_numpy(np.flatnonzero(shard.cut.owners == shard.group.rank)).to(positions.device)
    tops, indices = of_all_ranks(tops, shard, "argmax"), of_all_ranks(own[positions], shard, "argmax")
    return indices.masked_fill((tops != tops.amax(0)) & ~tops.isnan(), shard.cut.size).amin(0)


def _picked(x: ShardedTensor, index: Tensor) -> Tensor:
    """Gathers along the sharded axis. Each rank contributes the elements that it has."""
    group, axis, cut = x.sharding
    positions = cut.positions(index, group.rank)
    own = x.local.gather(axis, positions.clamp(min=0)).masked_fill(positions < 0, 0)
    return redistribute(own, Partial(group), Replicate(group), f"picking from {x.label}")


@rule("gather")
def _gather(call: Call, input: Tensor, dim: int, index: Tensor) -> Aligned | None:
    axes = kept(input.ndim, dim)
    if index.ndim != input.ndim or any(a is not None and input.shape[a] != index.shape[a] for a in axes):
        return None
    if not input.is_floating_point() or index.dtype != torch.int64 or index.shape[dim] != 1:
        return Aligned(call, [input, index], [axes, axes])
    return Aligned(call, [input, index], [axes, axes], across=lambda x: _picked(x, full_tensor(index)), is_loss=True)


@rule(F.nll_loss)
def _nll_loss(call: Call, input: Tensor, target: Tensor, weight: Tensor | None = None, **options: Any) -> Any:
    def across(x: ShardedTensor) -> Any:
        if x.sharding.axis != 1:
            return NotImplemented
        ignored = options.get("ignore_index", -100)
        valid = (labels := full_tensor(target)) != ignored
        picked = _picked(x, (classes := labels * valid).unsqueeze(1))
        first = torch.where(valid, 0, -100)  # torch's own function finishes the loss, with one class.
        losses = F.nll_loss(picked, first, reduction="none")
        counted = valid if weight is None else full_tensor(weight)[classes] * valid
        losses = _widened(losses, losses.dtype) * counted
        kind = options.get("reduction", "mean")
        loss = losses if kind == "none" else losses.sum() / (counted.sum() if kind == "mean" else 1)
        return loss.to(F.nll_loss(picked[:0], first[:0], reduction="sum").dtype)

    is_usual = input.ndim >= 2 and target.dtype == torch.int64 and target.shape == input.shape[:1] + input.shape[2:]
    is_usual = is_usual and options.get("size_average") is None and options.get("reduce") is None
    is_usual = is_usual and (weight is None or weight.shape == input.shape[1:2])
    if not is_usual or options.get("reduction", "mean") not in ("none", "sum", "mean"):
        return None
    return Aligned(call, [input], [[None] * input.ndim], across=across, is_loss=True)


def _norm(call: Call, input: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: Any, centres: bool) -> Aligned:
    dims = tuple(range(-len(shape), 0))

    def across(x: ShardedTensor) -> Any:
        if x.shape[dims[0] :] != tuple(shape) or any(t.shape != tuple(shape) for t in call.tensors()[1:]):
            return NotImplemented
        samples = [None if t is None else x.local.new_ones(1, dtype=t.dtype) for t in (x, weight, bias)]
        dtype = (F.layer_norm if centres else F.rms_norm)(samples[0], (1,), *samples[1 : 2 + centres]).dtype  # type: ignore[arg-type]
        y = _widened(x, dtype)
        y = y - y.mean(dims, keepdim=True) if centres else y
        y = y * (y.square().mean(dims, keepdim=True) + (torch.finfo(y.dtype).eps if eps is None else eps)).rsqrt()
        y = y if weight is None else y * weight
        return (y if bias is None else y + bias).to(dtype).contiguous()

    return replace(along(call, input, dims), across=across if input.is_floating_point() else None, keeps_shards=True)


@rule("layer_norm")
def _layer_norm(
    call: Call, input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Aligned:
    return _norm(call, input, normalized_shape, weight, bias, eps, centres=True)


@rule("rms_norm")
def _rms_norm(call: Call, input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Aligned:
    return _norm(call, input, normalized_shape, weight, None, eps, centres=False)


@rule(weight_norm)
def _weight_norm(call: Call, v: Tensor, g: Tensor, dim: int = 0) -> Aligned | None:
    """`v` is scaled to the norms `g`, which are taken over all its axes but `dim`."""
    others = [axis for axis in range(v.ndim) if axis != dim]

    def across(x: ShardedTensor) -> Tensor:
        wide = _widened(x, x.dtype)
        return (wide * (g / torch.linalg.vector_norm(wide, dim=others, keepdim=True))).to(x.dtype)

    if not others or dim < 0 or g.shape != tuple(1 if axis in others else n for axis, n in enumerate(v.shape)):
        return None
    return Aligned(call, [v, g], [kept(v.ndim, *others)] * 2, across=across, keeps_shards=True)
