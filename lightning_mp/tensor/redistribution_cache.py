"""Lets the layers that read one tensor, as q, k and v do, use one redistribution of it.

Autograd then adds up their partial gradients first, and one collective reduces the total.
"""

import weakref
from typing import Any, NamedTuple

from torch import Tensor

from lightning_mp._compat.tensors import has_storage, version_of


class _Entry(NamedTuple):
    source: weakref.ref
    state: tuple  # `_state_of(source)` when the entry was added
    number: int  # how many entries had been added by then
    value: Any


def _state_of(tensor: Tensor) -> tuple:
    """Returns a value that changes with every edit, and also with `detach_` and `.data =`, which count no version."""
    local = getattr(tensor, "local", tensor)
    memory = (local.untyped_storage(), local.storage_offset(), local.stride()) if has_storage(local) else None
    return version_of(local), local.grad_fn, local.shape, memory


class RedistributionCache:
    """Maps a tensor and a `kind`, such as a placement and a dtype, to the redistributed tensor.

    All ranks must have the same hits, so a hit never depends on when garbage is collected.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity  # An entry expires when this many more have been added.
        self._entries: dict[tuple, _Entry] = {}
        self._count = 0
        self.shares_leaves = False  # Only a compiler sets it, since eager code can edit a leaf's `.data` unseen.

    def find(self, tensor: Tensor, kind: object) -> Any:
        entry = self._entries.get((id(tensor), kind))
        if entry is None or entry.source() is not tensor or entry.state != _state_of(tensor) or self._is_expired(entry):
            return None
        return entry.value

    def leave(self, tensor: Tensor, kind: object, value: Any) -> Any:
        """Adds `value` to the cache, and returns it."""
        if tensor.grad_fn is None and not self.shares_leaves:
            return value
        key, entries = (id(tensor), kind), self._entries
        self._count += 1
        if self._count % self._capacity == 0:
            for expired in [each for each, entry in list(entries.items()) if self._is_expired(entry)]:
                entries.pop(expired, None)
        source = weakref.ref(tensor, lambda _: entries.pop(key, None))
        entries[key] = _Entry(source, _state_of(tensor), self._count, value)
        return value

    def clear(self) -> None:
        self._entries.clear()

    def _is_expired(self, entry: _Entry) -> bool:
        return self._count - entry.number >= self._capacity
