"""Follows a parameter through the calls that only rearrange it, index it, or work on it elementwise."""

import math
from itertools import accumulate
from typing import Any, NamedTuple

from torch import Tensor

from lightning_mp.plan.trace import Side
from lightning_mp.tensor.descriptions import Aligned, Indexed, Reshaped, Split
from lightning_mp.tensor.rules.channels import ByGroups


class View(NamedTuple):
    """A tensor that derives from a parameter. `sides` has the parameter's indices that lie along each of its axes."""

    parameter: str
    sides: tuple[Side | None, ...]

    @classmethod
    def of(cls, name: str, shape: tuple[int, ...]) -> "View":
        return cls(name, tuple(Side(d, range(n)) for d, n in enumerate(shape)))


def follow(view: View, description: Any, source: Tensor, results: list[Tensor]) -> list[View | None]:
    """Returns the view of each result of a call on `source`, or nothing if the call cannot be followed."""
    parameter, sides = view
    if isinstance(description, Aligned) and len(results) == 1:
        axes = next((description.axes_of(i) for i, t in enumerate(description.operands) if t is source), ())
        axes = range(-source.ndim, 0) if description.keeps_shards and source is description.operands[0] else axes
        moved, result = dict(zip(axes, sides)), results[0]
        is_picked = source.ndim > 2 and not any(t.is_floating_point() for t in description.operands if t is not source)
        if result.numel() == source.numel() or (is_picked and sum(axis is not None for axis in axes) > 1):
            return [View(parameter, tuple(moved.get(d) for d in range(-result.ndim, 0)))]
    elif isinstance(description, Reshaped) and _unstacks(view, description.shape, source.shape):
        return [View(parameter, (None, Side(0, range(description.shape[1]), description.shape[0]), sides[1]))]
    elif isinstance(description, Reshaped):
        kept = {key: side for key, side in zip(_axis_keys(source.shape), sides) if key[1] > 1}
        return [View(parameter, tuple(map(kept.get, _axis_keys(description.shape))))]
    elif isinstance(description, ByGroups) and description.x is source and results[0].shape == source.shape:
        return [View(parameter, tuple(side if d == description.axis else None for d, side in enumerate(sides)))]
    elif isinstance(description, (Indexed, Split)):
        return [_indexed(view, index) for index in indices_of(description)]
    return []


def _unstacks(view: View, new: Any, old: Any) -> bool:
    """Returns whether a reshape splits a matrix's rows into a stack, as for experts that are stored in one matrix."""
    is_matrix = len(old) == 2 and view == View.of(view.parameter, old)
    return is_matrix and len(new) == 3 and min(new) > 1 and new[2] == old[1]


def _axis_keys(shape: Any) -> list[tuple[int, int]]:
    """Returns each axis's size with the product of the earlier sizes. A reshape keeps an axis if it keeps both."""
    return [(math.prod(shape[:d]), size) for d, size in enumerate(shape)]


def _indexed(view: View, index: list[Any]) -> View:
    old = iter(view.sides)
    pairs = [(None if item is None else next(old), item) for item in index]
    kept: list[Any] = [(side, item) for side, item in pairs if item is None or isinstance(item, slice)]
    return View(view.parameter, tuple(side and side._replace(span=side.span[item]) for side, item in kept))


def indices_of(description: Indexed | Split) -> list[list[Any]]:
    """Returns the index that takes each result from the tensor."""
    if isinstance(description, Indexed):
        return [description.index]
    edges, axes = list(accumulate(description.sizes, initial=0)), range(description.tensor.ndim)
    return [[slice(a, b) if d == description.axis else slice(None) for d in axes] for a, b in zip(edges, edges[1:])]
