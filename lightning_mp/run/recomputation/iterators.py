"""An iterator cannot be rewound, so a block's first run records what it yields, and the second run replays that."""

import io
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from lightning_mp.run.random_state import RandomState


class StandIn:
    """Takes an iterator's place during one run. Afterwards it only passes calls on, in case the block has kept it."""

    def __init__(self, iterator: Iterator, advance: Callable[[Callable], Any]) -> None:
        self.iterator = iterator
        self.advance: Callable[[Callable], Any] | None = advance

    def __iter__(self) -> "StandIn":
        return self

    def __next__(self) -> Any:
        return self._call(self.iterator.__next__)

    def __len__(self) -> int:
        return len(self.iterator)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self.iterator)

    def send(self, value: Any) -> Any:
        return self._call(partial(self.iterator.send, value))  # type: ignore[attr-defined]

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "iterator"), name)

    @torch.compiler.disable
    def _call(self, step: Callable) -> Any:
        return step() if self.advance is None else self.advance(step)


class Recording:
    """The items that one call of a block takes from an iterator.

    The random state after each item is kept too, since a generator may draw random numbers.
    """

    def __init__(self, iterator: Iterator, device: torch.device) -> None:
        self._iterator, self._device = iterator, device
        self._items: list[tuple[Any, bytes]] = []

    def recorder(self) -> StandIn:
        def record(step: Callable) -> Any:
            self._items.append((item := step(), RandomState(self._device).dump()))
            return item

        return StandIn(self._iterator, record)

    def player(self) -> StandIn:
        items = iter(self._items)

        def replay(_: Callable) -> Any:
            item, state = next(items)  # it ends where the iterator has ended
            RandomState(self._device).restore(io.BytesIO(state))
            return item

        return StandIn(self._iterator, replay)
