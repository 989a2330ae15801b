"""The strides and the offset that a sharded tensor would have on one device.

A view remembers its root, the tensor that owns the memory, and the calls that led from there to it. Nothing more is
done until somebody asks. The calls are then repeated on a whole tensor without memory.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_mp._compat.dispatch import in_fake_mode
from lightning_mp._compat.recomputation import unrecorded
from lightning_mp.tensor.sharded import (
    Lineage,
    Proxy,
    ShardedTensor,
    WholeView,
    agreed_order,
    memory_order,
    proxy,
    wrap,
)

Order = tuple[int, ...] | None
Kind = tuple[torch.dtype, bool, bool]  # and whether the tensor is a conjugate, and a negative
_MOST_CALLS = 8


def nowhere() -> str:
    """A device on which tensors get no memory. While a compiler traces none do, and it may refuse meta tensors."""
    return "cpu" if in_fake_mode() else "meta"


class Geometry(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Geometry":
        return cls(tensor.shape, tensor.stride(), tensor.storage_offset())  # type: ignore[arg-type]

    def blank(self, dtype: torch.dtype) -> Tensor:
        """Returns a tensor without memory that has this geometry."""
        return torch.empty(self.extent(), dtype=dtype, device=nowhere()).as_strided(*self)

    def extent(self) -> int:
        """The elements that a storage needs to hold it."""
        return self.offset + 1 + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides) if n)

    def order(self) -> Order:
        return memory_order(self.blank(torch.uint8), -1)

    def is_dense(self) -> bool:
        """Whether its elements lie side by side, in any order."""
        axes = sorted((stride, n) for n, stride in zip(self.shape, self.strides) if n > 1)
        return all(stride == math.prod(n for _, n in axes[:place]) for place, (stride, _) in enumerate(axes))


def note_view(view: ShardedTensor, of: ShardedTensor, func: Callable, args: tuple, kwargs: dict, piece: Any) -> None:
    """`view` is `func(of, *args, **kwargs)`, or that result's item `piece`."""
    root, calls = of.lineage or Lineage.starting_at(of)
    if len(calls) >= _MOST_CALLS:  # as when a weight is set to a view of itself in every step
        calls = ((Tensor.as_strided, Geometry.of(blank_like(of, None)), {}, None),)
    view.make_view(tuple.__new__(Lineage, (root, (*calls, (func, args, kwargs, piece)))))


def root_of(tensor: ShardedTensor | WholeView) -> ShardedTensor:
    """Returns the tensor that owns a view's memory. Gradients reach it only through the view's elements."""
    base = tensor.base if isinstance(tensor, WholeView) else tensor
    if base.lineage is None or not base.lineage.calls:
        return base
    start = base.lineage.root
    root = wrap(base.local.as_strided(start.shape, start.strides, start.offset), start.sharding, label=base.label)
    root.make_view(Lineage(start, ()))
    return root


def order_of_root(root: ShardedTensor, tag: str | None) -> Order:
    """Returns the memory order that `root` would have on one device.

    If a slice has one element along the sharded axis, that takes a collective. Without `tag` each rank then guesses.
    """
    if min(root.sharding.cut.counts) <= 1 and root.is_of_parameter():
        return None
    return memory_order(root.local, root.sharding.axis) if tag is None else agreed_order(root, tag)


def keeping_order(result: Tensor, operands: Sequence[Any], axis: int) -> Tensor:
    """Corrects the strides of an elementwise result whose slices have one element along `axis`, as with a single head.

    The whole result would have its first operand's memory order. But such slices count as contiguous wherever that
    axis lies, and torch then forgets where. It remembers if the first operand is broadcast.
    """
    if not result.is_contiguous():
        return result
    first = next((each for each in operands if isinstance(each, Tensor) and each.ndim == result.ndim), None)
    order = (
        memory_order(first, axis)
        if first is not None and first.shape == result.shape and first.is_contiguous()
        else None
    )
    if order is None or memory_order(result, axis) == order:
        return result
    place = order.index(axis)
    return result.squeeze(axis).unsqueeze(place).movedim(place, axis)


def blank_like(tensor: Proxy, tag: str | None) -> Tensor:
    """A tensor without memory that is laid out as `tensor` would be on one device."""
    with unrecorded():
        if isinstance(tensor, WholeView):
            return tensor.on_one_device.blank(tensor.dtype)
        if not isinstance(tensor, ShardedTensor):
            return torch.empty(tensor.shape, dtype=tensor.dtype, device=nowhere())
        with torch.no_grad():
            root = root_of(tensor)
        order = order_of_root(root, tag) or tuple(range(root.ndim))
        blank = torch.empty_permuted(root.shape, order, dtype=tensor.dtype, device=nowhere())
        calls = () if tensor.lineage is None else tensor.lineage.calls
        for func, args, kwargs, piece in calls:
            blank = func(blank, *args, **kwargs)
            blank = blank if piece is None else blank[piece]
        return blank


def kind_of(tensor: Tensor) -> Kind:
    return tensor.dtype, tensor.is_conj(), tensor.is_neg()


def whole_view(base: ShardedTensor, order: Order, kind: Kind, gathered: Geometry, true: Geometry) -> WholeView:
    """A view that lies at `gathered` when `base` is gathered in `order`."""
    view = proxy(WholeView, base.local, gathered.shape, base.context, kind[0])
    view.base, view.order, view.geometry, view.on_one_device = base, order, gathered, true
    view.kind, view.label = kind, base.label
    return view


def view_of_root(tensor: ShardedTensor | WholeView, tag: str) -> WholeView:
    """The same tensor for a function that may reach beyond it, into the rest of its memory."""
    root, true = root_of(tensor), Geometry.of(blank_like(tensor, tag))
    return whole_view(root, order_of_root(root, tag), kind_of(tensor), true, true)
