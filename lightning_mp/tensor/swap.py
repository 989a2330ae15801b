"""Turns a tensor object into another in place, as when a parameter is sharded or becomes ordinary again."""

from typing import Any

from torch import Tensor

from lightning_mp._compat.tensors import swap_contents
from lightning_mp.tensor.sharded import Proxy, field_names


def become(tensor: Tensor, other: Tensor) -> None:
    """Swaps the contents and classes of two tensors.

    Optimizers and tied layers that refer to `tensor` see the new value.
    """
    if tensor is other:
        return
    swap_contents(tensor, other)
    mine, theirs = _take_fields(tensor), _take_fields(other)
    tensor.__class__, other.__class__ = type(other), type(tensor)
    for each, fields in ((tensor, theirs), (other, mine)):
        vars(each).update(fields)
        vars(each).pop("is_noted", None)
        if fields.get("context") is not None:
            fields["context"].live.add(each)


def _take_fields(tensor: Tensor) -> dict[str, Any]:
    """Removes and returns the attributes that belong to its proxy class. Attributes that the user has set stay."""
    if not isinstance(tensor, Proxy):
        return {}
    if tensor.context is not None:
        tensor.context.live.discard(tensor)
    return {name: vars(tensor).pop(name) for name in field_names(tensor) if name in vars(tensor)}
