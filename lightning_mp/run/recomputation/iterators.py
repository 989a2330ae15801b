"""An iterator cannot be rewound, so a block's first run records what it yields, and the second run replays that."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import torch

from lightning_mp.run.random_state import RandomState


class RecordedIterator:
    """Takes an iterator's place in both runs of one call of a block. At other times it only forwards to the iterator.

    The random state after each item is recorded too, since a generator may draw random numbers.
    """

    def __init__(self, iterator: Iterator, device: torch.device) -> None:
        self.original, self._device = iterator, device
        self.is_recording = True
        self._items: list[tuple[Any, bytes]] = []
        self._replay: Iterator[tuple[Any, bytes]] | None = None

    @contextmanager
    def replaying(self) -> Iterator[Self]:
        outer, self._replay = self._replay, iter(self._items)
        try:
            yield self
        finally:
            self._replay = outer

    @torch.compiler.disable
    def _next_item(self, advance: Callable[[], Any]) -> Any:
        if self._replay is not None:
            item, state = next(self._replay)  # this raises StopIteration where the original did
            RandomState(self._device).restore(io.BytesIO(state))
            return item
        item = advance()
        if self.is_recording:
            self._items.append((item, RandomState(self._device).dump()))
        return item

    def __next__(self) -> Any:
        return self._next_item(self.original.__next__)

    def send(self, value: Any) -> Any:
        return self._next_item(partial(self.original.send, value))  # type: ignore[attr-defined]

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self.original)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self.original)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "original"), name)
