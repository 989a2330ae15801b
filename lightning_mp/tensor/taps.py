"""Lets the consumers of one replicated tensor share one all-reduce of its gradient, as q, k and v do."""

import weakref
from typing import Any, NamedTuple

from torch import Tensor

from lightning_mp._compat.tensors import has_storage, version_of


class _Tap(NamedTuple):
    source: weakref.ref
    state: tuple  # of the source
    number: int  # how many taps had been left before it
    value: Any


def _state_of(tensor: Tensor) -> tuple:
    """Besides edits, `detach_` and setting `.data` make it another tensor, and they count no version."""
    local = getattr(tensor, "local", tensor)
    memory = (local.untyped_storage(), local.storage_offset(), local.stride()) if has_storage(local) else None
    return version_of(local), local.grad_fn, local.shape, memory


class Taps:
    """The first consumer leaves a tap here: a stand-in for the tensor, whose gradient is still this rank's share.

    All ranks must find the same taps, so whether one is found never depends on when garbage is collected.
    """

    def __init__(self, kept: int) -> None:
        """A tap is found until `kept` more have been left. That bounds what they can hold."""
        self._kept = kept
        self._taps: dict[tuple, _Tap] = {}
        self._count = 0
        self.shares_leaves = False  # in eager code a leaf's `.data` can be replaced without a trace

    def find(self, tensor: Tensor, kind: object) -> Any:
        tap = self._taps.get((id(tensor), kind))
        if tap is None or tap.source() is not tensor or tap.state != _state_of(tensor) or self._is_old(tap):
            return None
        return tap.value

    def leave(self, tensor: Tensor, kind: object, value: Any) -> Any:
        if tensor.grad_fn is None and not self.shares_leaves:
            return value
        key, taps = (id(tensor), kind), self._taps
        self._count += 1
        if self._count % self._kept == 0:
            for old in [old for old, tap in list(taps.items()) if self._is_old(tap)]:
                taps.pop(old, None)
        taps[key] = _Tap(weakref.ref(tensor, lambda _: taps.pop(key, None)), _state_of(tensor), self._count, value)
        return value

    def clear(self) -> None:
        self._taps.clear()

    def _is_old(self, tap: _Tap) -> bool:
        return self._count - tap.number >= self._kept
