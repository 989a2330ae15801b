"""Finds the elements that this rank stores of a tensor, or of a view of a sharded tensor, without communication."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lightning_mp._compat.tensors import is_alias
from lightning_mp.tensor.containers import map_tensors, tensors_in
from lightning_mp.tensor.geometry import Geometry, kind_of, replicated_view, view_of_root
from lightning_mp.tensor.sharded import ReplicatedView, ShardedTensor


class LocalElements(NamedTuple):
    """The index of `local[i, j, ...]` in the flattened tensor is `offsets[0][i] + offsets[1][j] + ...`."""

    local: Tensor
    offsets: list[np.ndarray]


def local_elements(tensor: Tensor) -> LocalElements | None:
    """Returns this rank's elements, or None for a view that is not one range along each axis, such as `w[::2]`."""
    strides = _strides(tensor.shape)
    if not isinstance(tensor, (ShardedTensor, ReplicatedView)):
        return LocalElements(tensor, [np.arange(size) * stride for size, stride in zip(tensor.shape, strides)])
    if tensor.context.mirrors or not tensor.numel():  # a mirror follows only the edits that are dispatched
        return None
    if isinstance(tensor, ShardedTensor):
        return _box(tensor, [0] * tensor.ndim, list(tensor.shape), strides)
    base = tensor.base
    if tensor.order is not None or tensor.kind != kind_of(base.local):
        return None
    starts = [int(start) for start in np.unravel_index(tensor.geometry.offset, tuple(base.shape))]
    lengths, steps = [1] * base.ndim, [0] * base.ndim
    free_axes = {stride: axis for axis, stride in enumerate(_strides(base.shape)) if base.shape[axis] > 1}
    for length, stride, step in zip(tensor.shape, tensor.geometry.strides, strides):
        if length > 1:
            axis = free_axes.pop(stride, None)
            if axis is None or starts[axis] + length > base.shape[axis]:
                return None
            lengths[axis], steps[axis] = length, step
    return _box(base, starts, lengths, strides=steps)


def _box(base: ShardedTensor, starts: Sequence[int], lengths: Sequence[int], strides: Sequence[int]) -> LocalElements:
    """Returns this rank's elements of a range along each axis. `strides` are those of the view that the ranges form."""
    local, offsets = base.local.detach(), []
    for axis, (start, length, stride) in enumerate(zip(starts, lengths, strides)):
        if axis == base.sharding.axis:
            own = np.flatnonzero(base.sharding.cut.owners == base.sharding.group.rank)
            first, last = np.searchsorted(own, [start, start + length]).tolist()
            local, indices = local.narrow(axis, first, last - first), own[first:last] - start
        else:
            local, indices = local.narrow(axis, start, length), np.arange(length)
        offsets.append(indices * stride)
    return LocalElements(local, offsets)


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def views_without_gathering(func: Callable, tensor: ShardedTensor | ReplicatedView, *args: Any, **kwargs: Any) -> Any:
    """Returns `func(tensor, ...)` as views that are gathered only if they are read, or None if the call copies."""
    view = view_of_root(tensor, "initialising it")
    blank = view.geometry.blank(view.dtype)
    result = func(blank, *args, **kwargs)
    if not all(is_alias(each, blank) for each in tensors_in(result)):
        return None
    return map_tensors(lambda x: replicated_view(view.base, view.order, view.kind, *[Geometry.of(x)] * 2), result)
