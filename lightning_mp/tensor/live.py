"""Keeps track of a mesh's sharded tensors without keeping them alive."""

from collections.abc import Iterator
from typing import Any
from weakref import ref

_FEWEST_SWEPT = 1024


class Live:
    """They are in the order in which they were added. Every call adds one, so the dead are only swept out at times."""

    def __init__(self) -> None:
        self._refs: dict[int, ref] = {}
        self._sweep_at = _FEWEST_SWEPT

    def add(self, tensor: Any) -> None:
        """As the newest."""
        refs, key = self._refs, id(tensor)
        if refs.pop(key, None) is None and len(refs) >= self._sweep_at:
            refs = self._refs = {key: each for key, each in refs.items() if each() is not None}
            self._sweep_at = max(_FEWEST_SWEPT, 2 * len(refs))
        refs[key] = ref(tensor)

    def discard(self, tensor: Any) -> None:
        self._refs.pop(id(tensor), None)

    def __iter__(self) -> Iterator[Any]:
        return (tensor for each in list(self._refs.values()) if (tensor := each()) is not None)

    def __reversed__(self) -> Iterator[Any]:
        return (tensor for each in reversed(list(self._refs.values())) if (tensor := each()) is not None)
