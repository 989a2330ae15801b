"""Tells from a torch function and its arguments what a call does to the sharded tensors among them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_mp._compat.operators import works_on_lists
from lightning_mp.tensor.containers import map_tensors, tensors_in
from lightning_mp.tensor.descriptions import HANDLERS
from lightning_mp.tensor.fallback import name_of
from lightning_mp.tensor.geometry import blank_like
from lightning_mp.tensor.rules import shapes
from lightning_mp.tensor.sharded import ReplicatedView, ShardedTensor

AUTOGRAD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_EDITING_OPERATORS = {f"__i{name}__" for name in "add sub mul truediv floordiv mod pow and or xor div".split()}  # noqa: SIM905


def uses_values(func: Callable, args: tuple) -> bool:
    """Returns whether a call reads its operands' values. `detach` and queries such as `stride` do not."""
    if func in HANDLERS:
        return func in AUTOGRAD or works_on_lists(name_of(func))
    return func not in shapes.DETACHES or not (args and isinstance(args[0], ShardedTensor))


def edited_by(func: Callable, args: tuple, kwargs: dict) -> list[Any]:
    """Returns the sharded tensors that the call edits in place, going by its name and its keyword arguments."""
    name = name_of(func).partition(".")[0]
    is_in_place = name.endswith("_") and not name.endswith("__") and name != "detach_"
    edits = is_in_place or name == "__setitem__" or name in _EDITING_OPERATORS or kwargs.get("inplace") is True
    first = args[:1] or list(kwargs.values())[:1]
    targets = tensors_in([first if edits else (), kwargs.get("out")])
    return [each for each in targets if isinstance(each, (ShardedTensor, ReplicatedView))]


def changes_nothing(func: Callable, args: tuple, kwargs: dict) -> bool:
    """Returns whether a cast would return its operand, as when a module is moved to the device that it is on."""
    x: Any = args[0] if args else None
    is_plain = isinstance(x, ShardedTensor) and len(tensors_in((args, kwargs))) == 1
    if not is_plain or "memory_format" in kwargs:
        return False
    if func is Tensor.contiguous:
        return blank_like(x, None).is_contiguous()
    empty = x.local.new_empty(0)
    return func(empty, *args[1:], **kwargs) is empty


def differentiate(to_leaf: Callable, to_full: Callable, func: Callable, args: tuple, kwargs: dict) -> Any:
    """Runs one of the `AUTOGRAD` functions. `to_leaf` maps its `inputs`, and then `to_full` maps all its tensors."""
    if func is torch.autograd.grad:
        args = (args[0], map_tensors(to_leaf, args[1]), *args[2:])
    elif kwargs.get("inputs"):
        kwargs = kwargs | {"inputs": map_tensors(to_leaf, kwargs["inputs"])}
    args, kwargs = map_tensors(to_full, (args, kwargs))
    return func(*args, **kwargs)
