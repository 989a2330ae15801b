"""Works out the strides and the offset that a sharded tensor would have on one device.

A view remembers its root, which is the tensor that owns the memory, and the view calls that lead from there. When the
strides are needed, those calls are replayed on a meta tensor of the root's full shape.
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
    ReplicatedView,
    ShardedTensor,
    agreed_order,
    memory_order,
    proxy,
    wrap,
)

Order = tuple[int, ...] | None
Kind = tuple[torch.dtype, bool, bool]  # a dtype, the conjugate bit and the negative bit
_MOST_CALLS = 8


def nowhere() -> str:
    """Returns a device on which tensors take no memory. Fake tensors never do, and a compiler may reject meta ones."""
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
        """Returns the number of elements that a storage needs to hold the tensor."""
        return self.offset + 1 + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides) if n)

    def order(self) -> Order:
        return memory_order(self.blank(torch.uint8), -1)

    def is_dense(self) -> bool:
        """Returns whether the elements fill their memory without gaps, in any order of the axes."""
        axes = sorted((stride, n) for n, stride in zip(self.shape, self.strides) if n > 1)
        return all(stride == math.prod(n for _, n in axes[:place]) for place, (stride, _) in enumerate(axes))


def note_view(view: ShardedTensor, of: ShardedTensor, func: Callable, args: tuple, kwargs: dict, piece: Any) -> None:
    """Records that `view` is `func(of, *args, **kwargs)`, or item `piece` of that result."""
    root, calls = of.lineage or Lineage.starting_at(of)
    if len(calls) >= _MOST_CALLS:  # as when a weight is set to a view of itself in every step
        calls = ((Tensor.as_strided, Geometry.of(blank_like(of, None)), {}, None),)
    view.make_view(tuple.__new__(Lineage, (root, (*calls, (func, args, kwargs, piece)))))


def root_of(tensor: ShardedTensor | ReplicatedView) -> ShardedTensor:
    """Returns the tensor that owns a view's memory. Gradients reach it only through the view's elements."""
    base = tensor.base if isinstance(tensor, ReplicatedView) else tensor
    if base.lineage is None or not base.lineage.calls:
        return base
    start = base.lineage.root
    root = wrap(base.local.as_strided(start.shape, start.strides, start.offset), start.sharding, label=base.label)
    root.make_view(Lineage(start, ()))
    return root


def order_of_root(root: ShardedTensor, tag: str | None) -> Order:
    """Returns the memory order that `root` would have on one device.

    If a shard has one element along the sharded axis, that takes a collective. Without `tag`, each rank then guesses.
    """
    if min(root.sharding.cut.counts) <= 1 and root.is_of_parameter():
        return None
    return memory_order(root.local, root.sharding.axis) if tag is None else agreed_order(root, tag)


def keeping_order(result: Tensor, operands: Sequence[Any], axis: int) -> Tensor:
    """Corrects the strides of an elementwise result whose shards have one element along `axis`, such as a single head.

    The full result would have its first operand's memory order. But such a shard counts as contiguous wherever that
    axis lies, so torch loses the axis's position. It keeps it only if the first operand is broadcast.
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
    """Returns a tensor without memory that has the shape and strides which `tensor` would have on one device."""
    with unrecorded():
        if isinstance(tensor, ReplicatedView):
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


def replicated_view(
    base: ShardedTensor, order: Order, kind: Kind, gathered: Geometry, true: Geometry
) -> ReplicatedView:
    """Makes a view that has the geometry `gathered` when `base` is gathered in `order`, and `true` on one device."""
    view = proxy(ReplicatedView, base.local, gathered.shape, base.context, kind[0])
    view.base, view.order, view.geometry, view.on_one_device = base, order, gathered, true
    view.kind, view.label = kind, base.label
    return view


def view_of_root(tensor: ShardedTensor | ReplicatedView, tag: str) -> ReplicatedView:
    """Returns the tensor as a view of its root, since `as_strided` may reach beyond its own elements."""
    root, true = root_of(tensor), Geometry.of(blank_like(tensor, tag))
    return replicated_view(root, order_of_root(root, tag), kind_of(tensor), true, true)
