"""The transfers that the replicas expect to need, from what they needed at the same point of earlier steps."""

from collections.abc import Callable, Hashable, Sequence
from enum import IntEnum
from typing import NamedTuple

import torch

_REMEMBERED = 1024


class Kind(IntEnum):
    WEIGHT = 0  # an all-gather of a weight
    GRADIENT = 1  # and one of its `.grad`
    REDUCTION = 2  # a reduce-scatter of the replicas' new gradients


class Transfer(NamedTuple):
    kind: int
    number: int  # of the weight
    dtype: torch.dtype | None = None  # to which each share is cast first


class Schedule:
    """Transfers in the order in which they are needed. A weight starts up to `window` bytes before its turn."""

    def __init__(self, transfers: Sequence[Transfer], size_of: Callable[[int], int], window: int) -> None:
        self.transfers = transfers
        self.starts: list[list[int]] = [[] for _ in transfers]  # at each turn, the places of the gathers to start
        earliest = 0  # so that they start in their own order
        for place, transfer in enumerate(transfers):
            turn, ahead = place, 0
            while transfer.kind == Kind.WEIGHT and turn > earliest and ahead < window:
                before = transfers[turn - 1]
                if before.kind != Kind.REDUCTION and before.number == transfer.number:  # that use may edit it
                    break
                turn -= 1
                ahead += 0 if before.kind == Kind.REDUCTION else size_of(before.number)
            if transfer.kind != Kind.REDUCTION:
                self.starts[turn].append(place)
                earliest = turn


class ScheduleCache:
    """A schedule for each stretch of a step, if that repeats itself. All replicas tell theirs the same."""

    def __init__(self, make: Callable[[Sequence[Transfer]], Schedule]) -> None:
        self._make = make
        self._schedules: dict[Hashable, Schedule] = {}
        self._last: dict[Hashable, list[Transfer]] = {}  # of the last time without a schedule

    def get(self, stretch: Hashable) -> Schedule | None:
        return self._schedules.get(stretch)

    def learn(self, stretch: Hashable, asked_for: list[Transfer], was_followed: bool) -> None:
        """`asked_for` are the transfers beyond its schedule. That `was_followed` if some replica needed all of it."""
        if stretch in self._schedules:
            if asked_for or not was_followed:
                del self._schedules[stretch]
        elif stretch in self._last or (asked_for and len(self._last) < _REMEMBERED):
            if asked_for and self._last.get(stretch, asked_for) == asked_for:
                self._schedules[stretch] = self._make(asked_for)
            self._last[stretch] = asked_for
