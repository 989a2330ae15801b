"""Finds and replaces the tensors among a call's arguments or results."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Applies `function` to the tensors in nested lists, tuples and dicts.

    Dispatch uses it since it is faster than pytree.
    """
    if isinstance(value, Tensor):
        return function(value)
    if type(value) is dict:
        return {key: map_tensors(function, item) for key, item in value.items()}
    if not isinstance(value, (list, tuple)) or type(value) is torch.Size:
        return value
    items = [map_tensors(function, item) for item in value]
    if all(new is old for new, old in zip(items, value)):
        return value
    return getattr(value, "_make", type(value))(items)


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    for item in value.values() if type(value) is dict else value if isinstance(value, (list, tuple)) else (value,):
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, (list, tuple, dict)) and type(item) is not torch.Size and item is not value:
            found += tensors_in(item)
    return found
