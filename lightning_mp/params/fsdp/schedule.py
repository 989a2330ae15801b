"""Predicts the transfers of a segment of a step from those that it needed in earlier steps."""

from collections.abc import Hashable, Sequence
from enum import IntEnum
from typing import NamedTuple

import torch

_MAX_SEGMENTS = 1024


class Kind(IntEnum):
    WEIGHT = 0  # an all-gather of a weight
    GRADIENT = 1  # an all-gather of a weight's `.grad`
    REDUCTION = 2  # a reduce-scatter of the replicas' new gradients


class Transfer(NamedTuple):
    kind: int
    weight: int  # its index in `Weights`
    dtype: torch.dtype | None = None  # to which each local shard is cast first


class Schedule:
    """Transfers in the order in which they are needed. Weights are prefetched up to `window` bytes ahead."""

    def __init__(self, transfers: Sequence[Transfer], sizes: Sequence[int], window: int) -> None:
        self.transfers = transfers
        self.starts: list[list[int]] = [[] for _ in transfers]  # for each position, the all-gathers to start there
        earliest = 0  # All-gathers start in the order in which they are needed.
        for position, transfer in enumerate(transfers):
            start, ahead = position, 0
            while transfer.kind == Kind.WEIGHT and start > earliest and ahead < window:
                before = transfers[start - 1]
                if before.kind != Kind.REDUCTION and before.weight == transfer.weight:  # That use may edit the weight.
                    break
                start -= 1
                ahead += 0 if before.kind == Kind.REDUCTION else sizes[before.weight]
            if transfer.kind != Kind.REDUCTION:
                self.starts[start].append(position)
                earliest = start


class ScheduleCache:
    """Holds a schedule for each segment that repeats itself. All replicas must record the same in their caches."""

    def __init__(self) -> None:
        self.schedules: dict[Hashable, Schedule] = {}
        self._requested: dict[Hashable, list[Transfer]] = {}  # when each segment last ran without a schedule

    def record(self, segment: Hashable, requested: list[Transfer], was_followed: bool) -> bool:
        """Drops a schedule that was wrong. Returns whether `requested` should become the segment's schedule.

        `requested` has the transfers that were not scheduled. `was_followed` says that some replica needed all others.
        """
        if segment in self.schedules:
            if requested or not was_followed:
                del self.schedules[segment]
            return False
        if segment not in self._requested and (not requested or len(self._requested) >= _MAX_SEGMENTS):
            return False
        before, self._requested[segment] = self._requested.get(segment, requested), requested
        return bool(requested) and before == requested
