"""Dropout with one device's mask. Every rank draws the full mask, and keeps its own shard as booleans."""

import math
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from lightning_mp._compat.autograd import direct
from lightning_mp._compat.dispatch import in_fake_mode, without_dispatch_modes
from lightning_mp.tensor import fused_dropout
from lightning_mp.tensor.descriptions import Aligned, Call, rule
from lightning_mp.tensor.geometry import Geometry, blank_like
from lightning_mp.tensor.placement import Shard
from lightning_mp.tensor.rules.noise import drawn
from lightning_mp.tensor.sharded import ShardedTensor, memory_order


@rule("dropout")
def _dropout(
    call: Call, input: Tensor, p: float, training: bool = True, inplace: bool = False, **kwargs: Any
) -> Aligned:
    p = float(p)

    def compute(shards: list[Tensor], sharding: Shard) -> Tensor:
        local = shards[0]
        return local.copy_(dropped(local, sharding, p)) if inplace else dropout(input, local, sharding, p)

    draws = 0 < p < 1 and kwargs.get("train", training)
    return Aligned(call, [input], None, compute if draws else None, in_place=inplace)


def dropout(input: Tensor, local: Tensor, sharding: Shard, p: float) -> Tensor:
    """Returns the local shard of `F.dropout(input, p)`, by the kernel that the device would use."""
    if fused_dropout.serves(local) and p < 1:
        return _dropped_as_fused(input, local, sharding, p)
    if local.is_cpu or local.is_meta or p == 1:
        return dropped(local, sharding, p)
    return local * drawn(lambda blank: torch.dropout(blank.fill_(1), p, True), local, sharding)  # by any kernel


def dropped(local: Tensor, sharding: Shard, p: float) -> Tensor:
    """Applies dropout as torch does on a CPU or in place: with `bernoulli_`, and a factor in the tensor's dtype."""
    p = float(p)  # `bernoulli_` draws otherwise for a tensor
    if p == 1:  # torch draws nothing
        return local * 0
    dtype = torch.bool if local.is_cpu or local.is_meta else local.dtype  # only a CPU draws alike for all dtypes
    keep = drawn(partial(_flip_coins, 1 - p), local, sharding, dtype=dtype)
    factor = _rounded_factor(p, local.dtype)
    if math.isinf(factor):  # in half precision; a dropped element must still be zero
        return local * keep.to(local.dtype).div_(1 - p)
    return _masked(local, keep.bool(), factor)


def _flip_coins(p: float, blank: Tensor) -> Tensor:
    """Fills `blank` in the order of its memory, which a compiler would not keep by itself."""
    order = memory_order(blank, -1) if in_fake_mode() else None
    (blank if order is None else blank.permute(order)).bernoulli_(p)
    return blank


@lru_cache(maxsize=64)
def _rounded_factor(p: float, dtype: torch.dtype) -> float:
    with without_dispatch_modes():
        return torch.ones((), dtype=dtype, device="cpu").div_(1 - p).real.item()


def _dropped_as_fused(input: Tensor, local: Tensor, sharding: Shard, p: float) -> Tensor:
    """Applies dropout as a GPU's fused kernel does, which does not round its factor to half precision."""
    is_view = isinstance(input, ShardedTensor) and input.lineage is not None
    view = Geometry.of(blank_like(input, None)) if is_view else None  # type: ignore[arg-type]
    keep = drawn(lambda mask: fused_dropout.draw(mask, local.dtype, p, view), local, sharding, dtype=torch.bool)
    return _masked(local, keep, 1 / (1 - p))


class _Masked(Function):
    """`x * keep * factor`, in that order, so that a dropped element cannot overflow. It is its own backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, keep: Tensor, factor: float) -> Tensor:
        ctx.save_for_backward(keep)
        ctx.factor = factor
        ctx.set_materialize_grads(False)
        if x.is_contiguous():  # one kernel on a GPU, whose result would not keep another memory order
            return torch.ops.aten.native_dropout_backward(x, keep, factor)
        return x * keep * factor

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        return None if grad is None else _masked(grad, *ctx.saved_tensors, ctx.factor), None, None


_masked = direct(_Masked)
