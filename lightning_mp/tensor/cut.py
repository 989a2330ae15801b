"""Which rank owns each index of an axis. Pure data, with no communication."""

import math
import weakref
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Self

import numpy as np
import torch
from torch import Tensor

_cached = lru_cache(maxsize=4096)


class Cut:
    """A rank stores the indices that it owns, in ascending order. Equal cuts are one object."""

    _known: weakref.WeakValueDictionary[tuple[bytes, int], "Cut"] = weakref.WeakValueDictionary()
    owners: np.ndarray
    ranks: int
    size: int
    counts: tuple[int, ...]
    spread: bool  # more than one rank owns something
    complete: bool  # every rank does
    _tables: dict[tuple, Tensor]

    def __new__(cls, owners: Sequence[int] | np.ndarray, ranks: int) -> "Cut":
        owners = np.array(owners, dtype=np.int32)
        key = (owners.tobytes(), ranks)
        cut = cls._known.get(key)
        if cut is None:
            cut = cls._known[key] = super().__new__(cls)
            cut.owners, cut.ranks, cut.size, cut._tables = owners, ranks, len(owners), {}
            cut.counts = tuple(np.bincount(owners, minlength=ranks).tolist())
            cut.spread, cut.complete = max(cut.counts) < cut.size, min(cut.counts) > 0
        return cut

    def __reduce__(self) -> tuple:
        return Cut, (self.owners, self.ranks)

    def __deepcopy__(self, memo: dict) -> Self:
        return self

    def __repr__(self) -> str:
        return f"Cut({self.ranges})"

    @cached_property
    def ranges(self) -> list[list[tuple[int, int]]]:
        """For each rank, the start and stop of each run of indices that it owns."""
        edges = [0, *(np.flatnonzero(np.diff(self.owners)) + 1).tolist(), self.size]
        ranges: list[list[tuple[int, int]]] = [[] for _ in range(self.ranks)]
        for start, stop in zip(edges, edges[1:] if self.size else []):
            ranges[self.owners[start]].append((start, stop))
        return ranges

    def take(self, whole: Tensor, axis: int, rank: int) -> Tensor:
        """A rank's part of `whole`: a view where it can be one."""
        ranges = self.ranges[rank]
        if len(ranges) > 1:
            return whole.index_select(axis, self._table(rank, whole.device, False))
        return whole.narrow(axis, ranges[0][0] if ranges else 0, self.counts[rank])

    def put(self, whole: Tensor, axis: int, rank: int, part: Tensor) -> None:
        if len(self.ranges[rank]) > 1:
            whole.index_copy_(axis, self._table(rank, whole.device, False), part)
        else:
            self.take(whole, axis, rank).copy_(part)

    def positions(self, indices: Tensor, rank: int) -> Tensor:
        """Where the rank stores each of `indices`, or -1. An index out of range is an error, as on one device."""
        return self._table(rank, indices.device, True).index_select(0, indices.reshape(-1)).view(indices.shape)

    def position(self, index: int, rank: int) -> int:
        """How many indices below `index` the rank owns."""
        return sum(max(0, min(stop, index) - start) for start, stop in self.ranges[rank])

    def _table(self, rank: int, device: torch.device, inverse: bool) -> Tensor:
        key = (rank, device, inverse)
        if key not in self._tables:
            mine = self.owners == rank
            table = np.where(mine, mine.cumsum() - 1, -1) if inverse else np.flatnonzero(mine)
            with torch.inference_mode(False):
                self._tables[key] = torch.from_numpy(table).to(device)
        return self._tables[key]

    @cached_property
    def _pattern(self) -> tuple[int, int]:
        """The longest block within which the owner never changes, and the shortest period of the owners."""
        block = math.gcd(self.size, *(np.flatnonzero(np.diff(self.owners)) + 1).tolist())
        blocks = self.owners[::block]
        divisors = np.flatnonzero(len(blocks) % np.arange(1, len(blocks) + 1) == 0) + 1
        return block, block * int(next(n for n in divisors if np.array_equal(blocks[n:], blocks[: len(blocks) - n])))


@_cached
def even(size: int, ranks: int) -> Cut:
    """Adjacent ranges whose sizes differ by one at most, the longer ones first."""
    return Cut(np.repeat(np.arange(ranks), [size // ranks + (r < size % ranks) for r in range(ranks)]), ranks)


@_cached
def between(cut: Cut, start: int, stop: int) -> Cut:
    return Cut(cut.owners[start:stop], cut.ranks)


@_cached
def joined(*cuts: Cut) -> Cut:
    return Cut(np.concatenate([cut.owners for cut in cuts]), cuts[0].ranks)


@_cached
def coarsened(cut: Cut, factor: int) -> Cut | None:
    """The cut of groups of `factor` adjacent indices, if no group is divided."""
    return Cut(cut.owners[::factor], cut.ranks) if cut._pattern[0] % factor == 0 else None


@_cached
def reshaped(cut: Cut, axis: int, old: tuple[int, ...], new: tuple[int, ...]) -> tuple[int, Cut] | None:
    """The axis and cut after a reshape, if the owner of an element still depends on one axis alone."""
    block, period = cut._pattern
    stride, inner = math.prod(old[axis + 1 :]), 1
    for candidate in reversed(range(len(new))):
        outer = inner * new[candidate]
        if block * stride % inner == 0 and outer % (period * stride) == 0:
            owners = np.repeat(cut.owners[:period:block], block * stride // inner)
            return candidate, Cut(np.tile(owners, outer // (period * stride)), cut.ranks)
        inner = outer
    return None
