"""Differentiable collectives, in conjugate pairs: each is the other's backward, to any order.

The gradient of a tensor that is the same on all ranks is the whole gradient, and the same on all ranks too.
A missing gradient stays missing, since an optimizer would take zeros for one.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from lightning_mp._compat.recomputation import is_recorded, unrecorded
from lightning_mp.comm.group import Group
from lightning_mp.tensor.cut import Cut


class Shard(NamedTuple):
    group: Group
    axis: int
    cut: Cut

    def take(self, whole: Tensor) -> Tensor:
        return self.cut.take(whole, self.axis, self.group.rank)

    def shape_of(self, shape: Sequence[int], rank: int | None = None) -> list[int]:
        """`shape` as a whole tensor has it, or as `rank` stores it."""
        sizes = list(shape)
        sizes[self.axis] = self.cut.size if rank is None else self.cut.counts[rank]
        return sizes


def direct(function: type[Function]) -> Callable[..., Any]:
    """`function.apply` without its layer of Python, which costs as much as a small collective."""
    return torch._C._FunctionBase.__dict__["apply"].__get__(None, function)


def assemble(local: Tensor, sharding: Shard, tag: str, order: Sequence[int] | None = None) -> Tensor:
    """The whole tensor, without gradient. `order` lists its axes from the outermost in memory to the innermost."""
    counts = [math.prod(sharding.shape_of(local.shape, rank)) for rank in range(sharding.cut.ranks)]
    with unrecorded():
        return _place(sharding.group.all_gather(local.detach(), counts, tag), counts, local.shape, sharding, order)


def collect(local: Tensor, sharding: Shard, tag: str) -> Tensor | None:
    """The whole tensor on the group's first rank, and None on the others."""
    counts = [math.prod(sharding.shape_of(local.shape, rank)) for rank in range(sharding.cut.ranks)]
    parts = sharding.group.all_to_all(local.detach(), [[n] + [0] * (len(counts) - 1) for n in counts], tag)
    return _place(parts, counts, local.shape, sharding, None) if sharding.group.rank == 0 else None


def _place(
    parts: Tensor, counts: list[int], shape: Sequence[int], sharding: Shard, order: Sequence[int] | None
) -> Tensor:
    _, axis, cut = sharding
    sizes = sharding.shape_of(shape)
    if order is None and math.prod(sizes[:axis]) == 1 and cut.in_order:
        return parts.view(sizes).detach()  # detached, it is no view to autograd and may be edited in place
    whole = torch.empty_permuted(sizes, tuple(order or range(len(sizes))), dtype=parts.dtype, device=parts.device)
    for rank, part in enumerate(parts.split(counts)):
        cut.put(whole, axis, rank, part.view(sharding.shape_of(shape, rank)))
    return whole


def _sum(partial: Tensor, group: Group, tag: str) -> Tensor:
    if not is_recorded():
        return group.all_reduce(partial.contiguous(), tag)
    with unrecorded():  # the recomputation may get `partial` again, so it must stay as it is
        return group.all_reduce(partial.clone(memory_format=torch.contiguous_format), tag)


class _Copy(Function):
    """Forward: nothing. Backward: sum over the ranks."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group, tag: str) -> Tensor:
        ctx.group, ctx.tag = group, tag
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        if grad is None:
            return None, None, None
        mine = grad.clone(memory_format=torch.contiguous_format)
        return reduce_(mine, ctx.group, f"gradient of {ctx.tag}"), None, None


class _Reduce(Function):
    """Forward: sum over the ranks. Backward: nothing."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group, tag: str) -> Tensor:
        ctx.group, ctx.tag = group, tag
        ctx.set_materialize_grads(False)
        return _sum(tensor.detach(), group, tag)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        if grad is None:
            return None, None, None
        return copy(grad, ctx.group, ctx.tag), None, None


class _Gather(Function):
    """Forward: join the ranks' parts. Backward: keep this rank's part."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, sharding: Shard, tag: str, order: Sequence[int] | None) -> Tensor:
        ctx.sharding, ctx.tag = sharding, tag
        ctx.set_materialize_grads(False)
        return assemble(local, sharding, tag, order)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Tensor | None, None, None, None]:
        if grad is None:
            return None, None, None, None
        if hasattr(grad, "gathered"):  # a hook or a custom function has returned a sharded tensor
            grad = grad.gathered()
        return scatter(grad.to_dense(), ctx.sharding, ctx.tag), None, None, None


class _Scatter(Function):
    """Forward: keep this rank's part. Backward: join the ranks' parts."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, sharding: Shard, tag: str) -> Tensor:
        ctx.sharding, ctx.tag = sharding, tag
        ctx.set_materialize_grads(False)
        return sharding.take(whole).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        if grad is None:
            return None, None, None
        return gather(grad, ctx.sharding, f"gradient of {ctx.tag}"), None, None


_copy, _reduce, _gather, _scatter = map(direct, (_Copy, _Reduce, _Gather, _Scatter))


def tracked(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def copy(tensor: Tensor, group: Group, tag: str) -> Tensor:
    """A whole tensor, for use on a slice."""
    return _copy(tensor, group, tag) if tracked(tensor) else tensor


def reduce_(partial: Tensor, group: Group, tag: str) -> Tensor:
    """The sum of the ranks' tensors. It overwrites `partial`, which nothing else may need."""
    return _reduce(partial, group, tag) if tracked(partial) else _sum(partial, group, tag)


def gather(local: Tensor, sharding: Shard, tag: str, order: Sequence[int] | None = None) -> Tensor:
    return _gather(local, sharding, tag, order) if tracked(local) else assemble(local, sharding, tag, order)


def scatter(whole: Tensor, sharding: Shard, tag: str) -> Tensor:
    return _scatter(whole, sharding, tag) if tracked(whole) else sharding.take(whole)


class Taps:
    """Lets the consumers of one whole tensor share one collective of its gradient, as q, k and v do.

    The first consumer leaves a tap here: a stand-in for the tensor whose gradient is still this rank's share.
    All ranks must find the same taps, so whether one is found never depends on when garbage is collected.
    """

    _KEPT = 256  # bounds what a step that never runs backward can hold

    def __init__(self) -> None:
        self._taps: dict[tuple, tuple[weakref.ref, int, int, Tensor]] = {}
        self._count = 0

    def find(self, tensor: Tensor, kind: object) -> Tensor | None:
        entry = self._taps.get((id(tensor), kind))
        if entry is None or entry[0]() is not tensor or entry[1] != tensor._version:
            return None
        return entry[3] if self._count - entry[2] < self._KEPT else None

    def leave(self, tensor: Tensor, kind: object, tap: Tensor) -> Tensor:
        if tensor.grad_fn is None:  # a leaf's `.data` can be replaced without a trace
            return tap
        key, taps = (id(tensor), kind), self._taps
        self._count += 1
        if self._count % self._KEPT == 0:
            for old in [old for old, entry in list(taps.items()) if self._count - entry[2] >= self._KEPT]:
                taps.pop(old, None)
        taps[key] = (weakref.ref(tensor, lambda _: taps.pop(key, None)), tensor._version, self._count, tap)
        return tap

    def clear(self) -> None:
        self._taps.clear()


taps = Taps()
