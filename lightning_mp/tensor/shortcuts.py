"""Spares a call its rule if one like it has run before: with the same function, shapes, cuts and other arguments.

A step that has done nothing but work on slices says how to do that `again`. This package then costs a call little
more than the making of its result.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_mp.tensor.sharded import ShardedParameter, ShardedTensor

# It takes the call's function, its tensors, and its arguments with slices in place of the sharded tensors.
Shortcut = Callable[[Callable, list[Any], list[Any], dict[str, Any]], Any]

_MOST = 4096  # for a mesh; lengths that change in every step must not make them grow
_EXACT = frozenset({int, type(None), type(...), str, torch.dtype, torch.device, torch.memory_format, torch.Size})


def remember(known: dict, key: tuple, tensors: list[Any], step: Any, result: Any, kind: Callable[[], Any]) -> None:
    """After `step` has given `result`. `kind()` is kept beside the shortcut."""
    if len(tensors) > 1 and any(each.numel() == 1 and not each.is_floating_point() for each in tensors):
        return  # a rule may have read that one as an axis, a size or a bound
    if hasattr(step, "again") and (shortcut := step.again(result)) is not None:
        if len(known) >= _MOST:
            known.clear()
        known[key] = shortcut, kind()


def signature(values: Any, key: list[Any], tensors: list[Any]) -> list[Any] | None:
    """Adds to `key` all of `values` that a shortcut depends on, and to `tensors` those among them.

    Returns the values with slices in place of the sharded tensors, or None if one is of another kind.
    """
    found: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is ShardedTensor or kind is ShardedParameter:
            key += (value.sharding, value.sizes)
            tensors.append(value)
            value = value.local
        elif kind in _EXACT:
            key.append(value)
        elif kind is Tensor or kind is nn.Parameter:
            if value.is_nested:
                return None
            key += (Tensor, value.shape, value.dtype, value.layout, value.requires_grad)
            tensors.append(value)
        elif kind is float or kind is bool:  # which would be equal to an int
            key += (kind, value)
        elif kind is slice:
            bounds = value.start, value.stop, value.step
            if not _EXACT.issuperset(map(type, bounds)):
                return None
            key += (slice, bounds)
        elif kind is tuple or kind is list:
            key += (kind, len(value))
            if (items := signature(value, key, tensors)) is None:
                return None
            value = kind(items)
        else:
            return None
        found.append(value)
    return found
