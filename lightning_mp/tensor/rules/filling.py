"""Keeps a tensor sharded that is made by `new_empty` and filled piece by piece, as keys are in latent attention."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from lightning_mp.tensor.descriptions import Aligned, Call, Composite, Indexed, describe, handles, kept, rule
from lightning_mp.tensor.placement import Shard
from lightning_mp.tensor.rules.autograd import ask_the_shard
from lightning_mp.tensor.rules.shapes import getitem
from lightning_mp.tensor.sharded import Proxy, ShardedParameter, ShardedTensor


def _is_owned_by_a_mode(x: ShardedTensor) -> bool:
    return any(mode.owns(x) for mode in x.context.modes)


@rule("new_empty")
def _blank(call: Call, x: Tensor, *sizes: Any, size: Any = None, dtype: Any = None) -> Aligned | None:
    """A new tensor that differs from an activation only in its features will be filled from it, so it is sharded.

    Any other may be a buffer for the user's own collective, which each rank fills in its own way.
    """
    shape = size if size is not None else sizes[0] if isinstance(sizes[0], (list, tuple)) else sizes
    if x.ndim < 3 or tuple(shape[:-1]) != x.shape[:-1] or shape[-1] == x.shape[-1]:
        return None

    def compute(shards: list[Tensor], sharding: Shard) -> Tensor:
        return call.func(shards[0], sharding.shape_of(shape, sharding.group.rank), dtype=dtype)

    return Aligned(call, [x], [kept(x.ndim, -1)], compute)


@handles(Tensor.new_empty)
def _new_tensor(func: Callable, x: Any, *args: Any, **kwargs: Any) -> Any:
    """Tries the rule above. Failing that the new tensor is an ordinary one, which needs no collective."""
    is_activation = isinstance(x, ShardedTensor) and not x.is_of_parameter() and not _is_owned_by_a_mode(x)
    description = describe(func, (x, *args), kwargs) if is_activation and x.context.in_lockstep else None
    result = NotImplemented if description is None else description.run()
    return ask_the_shard(func, x, *args, **kwargs) if result is NotImplemented else result


@rule("__setitem__")
def _assign(call: Call, x: Tensor, index: Any, value: Any) -> Composite | None:
    """Describes an assignment as `x[index].copy_(value)`, if the index covers all of the sharded axis."""
    view = getitem(call, x, index)
    if not isinstance(view, Indexed) or not isinstance(value, Tensor) or not value.ndim:
        return None
    if value.ndim > sum(item is None or isinstance(item, slice) for item in view.index):
        return None
    if isinstance(x, Proxy):
        if not isinstance(x, ShardedTensor) or isinstance(x, ShardedParameter) or _is_owned_by_a_mode(x):
            return None
        _, axis, cut = x.sharding
        item = [item for item in view.index if item is not None][axis]
        if not isinstance(item, slice) or item.indices(cut.size) != (0, cut.size, 1):
            return None

    def assign() -> None:
        x[index].copy_(value)

    return Composite(assign, verbatim=True)
