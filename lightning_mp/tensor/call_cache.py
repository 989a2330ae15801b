"""Caches a call's `LocalCall` by its signature: the function, the shapes, the cuts and all other arguments.

A call that hits the cache does not run its rule, and costs little more than wrapping its result.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_mp.tensor.call_kind import CallKind
from lightning_mp.tensor.local_call import LocalCall
from lightning_mp.tensor.sharded import Proxy, ShardedParameter, ShardedTensor

_MAX_ENTRIES = 4096  # for each mesh, so that lengths which change in every step cannot make the cache grow
_EXACT = frozenset({int, type(None), type(...), str, torch.dtype, torch.device, torch.memory_format, torch.Size})


@dataclass(slots=True)
class CachedCall:
    local_call: LocalCall
    moves_operands: bool  # whether an ordinary operand must be redistributed first
    kind: CallKind
    fix_aliasing: Callable | None  # from `aliasing.FIXES`


def is_cacheable(local_call: LocalCall, tensors: list[Tensor]) -> bool:
    """Returns whether a `LocalCall` serves every call with this one's signature."""
    if not local_call.is_repeatable or len(local_call.inputs) != len(tensors):
        return False
    if len(tensors) > 1 and any(each.numel() == 1 and not each.is_floating_point() for each in tensors):
        return False  # The rule may have read that tensor's value as an axis, a size or a bound.
    if local_call.function is not None and len(set(map(id, tensors))) < len(tensors):
        return False  # A tensor that is passed twice hides whether the function takes them in the call's order.
    # Rules choose what to all-gather by facts that are not in the signature, such as a shard's dtype.
    return not any(isinstance(each, Proxy) for each in local_call.operands_to_move(tensors))


def store(cache: dict[tuple, CachedCall], key: tuple, cached: CachedCall) -> None:
    if len(cache) >= _MAX_ENTRIES:
        cache.clear()
    cache[key] = cached


def add_to_signature(values: Iterable, key: list[Any], tensors: list[Any], shards: list[Tensor]) -> list[Any] | None:
    """Appends the signature of some arguments to `key`, their tensors to `tensors`, and the local ones to `shards`.

    Returns the arguments with local shards in place of sharded tensors, or None if one has a type without a signature.
    """
    local_values: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is ShardedTensor or kind is ShardedParameter:
            key += (value.sharding, value.sizes)
            tensors.append(value)
            value = value.local
            shards.append(value)
        elif kind in _EXACT:
            key.append(value)
        elif kind is Tensor or kind is nn.Parameter:
            if value.is_nested:
                return None
            key += (Tensor, value.shape, value.dtype, value.layout, value.requires_grad)
            tensors.append(value)
            shards.append(value)
        elif kind is float or kind is bool:  # Without its type, the value would be equal to an int.
            key += (kind, value)
        elif kind is slice:
            bounds = value.start, value.stop, value.step
            if not _EXACT.issuperset(map(type, bounds)):
                return None
            key += (slice, bounds)
        elif kind is tuple or kind is list:
            key += (kind, len(value))
            if (items := add_to_signature(value, key, tensors, shards)) is None:
                return None
            value = kind(items)
        else:
            return None
        local_values.append(value)
    return local_values
