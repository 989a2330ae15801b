"""Keeps track of a mesh's sharded tensors without keeping them alive."""

from collections.abc import Iterator
from typing import Any
from weakref import ref

_FEWEST_SWEPT = 1024


class Live:
    """Weak references, in the order of creation. Every call adds one, so dead ones are removed only now and then."""

    def __init__(self) -> None:
        self._refs: dict[int, ref] = {}
        self._sweep_at = _FEWEST_SWEPT

    def add(self, tensor: Any) -> None:
        """Adds the tensor as the newest."""
        key = id(tensor)
        if self._refs.pop(key, None) is None and len(self._refs) >= self._sweep_at:
            self._sweep()
        self._refs[key] = ref(tensor)

    def discard(self, tensor: Any) -> None:
        self._refs.pop(id(tensor), None)

    def __iter__(self) -> Iterator[Any]:
        return (tensor for each in list(self._refs.values()) if (tensor := each()) is not None)

    def __reversed__(self) -> Iterator[Any]:
        """Yields the newest first, and drops the dead references that it passes. Nothing may be added meanwhile."""
        for key in reversed(list(self._refs)):
            if (tensor := self._refs[key]()) is None:
                del self._refs[key]
            else:
                yield tensor

    def _sweep(self) -> None:
        self._refs = {key: each for key, each in self._refs.items() if each() is not None}
        self._sweep_at = max(_FEWEST_SWEPT, 2 * len(self._refs))
