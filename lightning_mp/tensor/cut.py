"""A cut says which rank owns each index of an axis. It is plain data, and involves no communication."""

import functools
import math
import operator
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from lightning_mp._compat.dispatch import in_fake_mode
from lightning_mp._compat.recomputation import unrecorded
from lightning_mp.comm.transports.base import Sizes

_Function = TypeVar("_Function", bound=Callable)
_CACHE_ENTRIES, _CACHE_ELEMENTS = 4096, 1 << 20  # limits for each cached function, in entries and in pattern elements
_MULTIPLE = 8  # a GPU's fast matrix products read 16 bytes, or 8 half-precision numbers, at once
_LEAST_ALIGNED = 512  # from this many indices for each rank, alignment keeps the shards within 2% of each other


class Cut:
    """Maps each index of an axis to a rank. A rank stores its indices in ascending order. Equal cuts are one object.

    The owners are `pattern` with each entry repeated `block` times, and all of that repeated `tiles` times. For
    example, Cut([0, 1], 2, block=2, tiles=2) has the owners 0 0 1 1 0 0 1 1. So the cut of a flattened activation takes
    no more room than that of its features.
    """

    _known: weakref.WeakValueDictionary[tuple, "Cut"] = weakref.WeakValueDictionary()
    pattern: np.ndarray
    block: int  # always as large as possible
    tiles: int  # always as large as possible
    ranks: int
    size: int
    counts: Sizes
    spread: bool  # whether more than one rank owns an index
    complete: bool  # whether every rank owns an index
    _tables: dict[tuple, Tensor]

    def __new__(cls, pattern: Sequence[int] | np.ndarray, ranks: int, block: int = 1, tiles: int = 1) -> "Cut":
        pattern, block, tiles = _shortest(np.asarray(pattern, dtype=np.int32), block, tiles)
        key = (pattern.tobytes(), block, tiles, ranks)
        cut = cls._known.get(key)
        if cut is None:
            cut = cls._known[key] = super().__new__(cls)
            cut.pattern, cut.block, cut.tiles, cut.ranks = np.frombuffer(key[0], np.int32), block, tiles, ranks
            cut.size, cut._tables = len(pattern) * block * tiles, {}
            cut.counts = Sizes((np.bincount(pattern, minlength=ranks) * (block * tiles)).tolist())
            cut.spread, cut.complete = max(cut.counts) < cut.size, min(cut.counts) > 0
        return cut

    def __reduce__(self) -> tuple:
        return Cut, (self.pattern, self.ranks, self.block, self.tiles)

    def __deepcopy__(self, memo: dict) -> Self:
        return self

    def __repr__(self) -> str:
        return f"Cut({self.ranges})"

    @property
    def owners(self) -> np.ndarray:
        """The owner of every index."""
        return np.tile(np.repeat(self.pattern, self.block), self.tiles)

    def owner(self, index: int) -> int:
        return int(self.pattern[index // self.block % len(self.pattern)])

    @cached_property
    def runs(self) -> tuple[np.ndarray, np.ndarray]:
        """The edges of the runs of indices that have one owner, and those owners."""
        blocks = np.tile(self.pattern, self.tiles)
        starts = np.flatnonzero(np.diff(blocks, prepend=-1))
        return np.append(starts, len(blocks)) * self.block, blocks[starts]

    def ranges_of(self, rank: int) -> list[tuple[int, int]]:
        """Returns the start and stop of each run of indices that `rank` owns."""
        edges, owners = self.runs
        own = np.flatnonzero(owners == rank)
        return list(zip(edges[own].tolist(), edges[own + 1].tolist()))

    @property
    def ranges(self) -> list[list[tuple[int, int]]]:
        return [self.ranges_of(rank) for rank in range(self.ranks)]

    @cached_property
    def in_order(self) -> bool:
        """Whether concatenating the shards in rank order gives the full tensor."""
        return self.tiles == 1 and bool((np.diff(self.pattern) >= 0).all())

    @cached_property
    def _starts(self) -> list[int | None]:
        """For each rank, its first index if its indices are contiguous, and otherwise None."""
        starts: list[int | None] = [0] * self.ranks
        for rank, first, last, count in zip(*_spans(self.pattern)):
            starts[rank] = first * self.block if self.tiles == 1 and last - first + 1 == count else None
        return starts

    def take(self, full: Tensor, axis: int, rank: int) -> Tensor:
        """Returns a rank's shard of a full tensor, as a view where possible."""
        if full.is_sparse:
            return full.index_select(axis, torch.from_numpy(np.flatnonzero(self.owners == rank)).to(full.device))
        start = self._starts[rank]
        if start is not None:
            return full.narrow(axis, start, self.counts[rank])
        axis %= full.ndim
        blocks = self._in_blocks(full, axis, len(self.pattern))
        return blocks.index_select(axis + 1, self._table(rank, full.device, False)).flatten(axis, axis + 2)

    def put(self, full: Tensor, axis: int, rank: int, part: Tensor) -> None:
        if self._starts[rank] is not None:
            self.take(full, axis, rank).copy_(part)
            return
        axis, table = axis % full.ndim, self._table(rank, full.device, False)
        blocks = self._in_blocks(full, axis, len(self.pattern))
        blocks.index_copy_(axis + 1, table, self._in_blocks(part, axis, len(table)))

    def _in_blocks(self, tensor: Tensor, axis: int, blocks: int) -> Tensor:
        return tensor.unflatten(axis, (self.tiles, blocks, self.block))

    def positions(self, indices: Tensor, rank: int) -> Tensor:
        """Returns each index's position in the rank's shard, or -1. An index out of range raises, as on one device."""
        return self._table(rank, indices.device, True).index_select(0, indices.reshape(-1)).view(indices.shape)

    def position(self, index: int, rank: int) -> int:
        """Returns how many indices below `index` the rank owns."""
        start = self._starts[rank]
        if start is not None:
            return min(max(index - start, 0), self.counts[rank])
        blocks, inside = divmod(index, self.block)
        tiles, place = divmod(blocks, len(self.pattern))
        before = int(np.count_nonzero(self.pattern[:place] == rank)) * self.block
        return tiles * self.counts[rank] // self.tiles + before + (inside if self.owner(index) == rank else 0)

    def _table(self, rank: int, device: torch.device, inverse: bool) -> Tensor:
        """Returns the rank's positions in the pattern. With `inverse`, maps each index to its position in the shard."""
        key = (rank, device, inverse)
        if in_fake_mode() or key not in self._tables:
            mine = (self.owners if inverse else self.pattern) == rank
            table = np.where(mine, mine.cumsum() - 1, -1) if inverse else np.flatnonzero(mine)
            if in_fake_mode():  # the table becomes a constant of the traced graph
                return torch.tensor(table.tolist(), dtype=torch.int64, device=device)
            with torch.inference_mode(False), unrecorded():
                self._tables[key] = torch.from_numpy(table).to(device)
        return self._tables[key]


def _spans(pattern: np.ndarray) -> tuple[list[int], ...]:
    """Returns the ranks in the pattern, and for each its first position, its last position and its count."""
    ranks, firsts, counts = np.unique(pattern, return_index=True, return_counts=True)
    lasts = len(pattern) - 1 - np.unique(pattern[::-1], return_index=True)[1]
    return tuple(each.tolist() for each in (ranks, firsts, lasts, counts))


def _shortest(pattern: np.ndarray, block: int, tiles: int) -> tuple[np.ndarray, int, int]:
    """Returns the shortest pattern, with its block and tiles, that describes the same owners."""
    if not len(pattern) * block * tiles:
        return pattern[:0], 1, 1
    changes = np.flatnonzero(np.diff(pattern)) + 1
    if not len(changes):
        return pattern[:1], len(pattern) * block * tiles, 1
    run = int(np.gcd.reduce(changes, initial=len(pattern)))
    pattern = pattern[::run]
    divisors = np.flatnonzero(len(pattern) % np.arange(1, len(pattern) + 1) == 0) + 1
    period = next(int(n) for n in divisors if np.array_equal(pattern[n:], pattern[: len(pattern) - n]))
    return pattern[:period], block * run, tiles * len(pattern) // period


def _cached(function: _Function) -> _Function:
    """Caches a function of cuts.

    The cache is cleared when full, so that changing sequence lengths cannot make it grow.
    """
    results: dict[tuple, Any] = {}
    elements = 0

    @functools.wraps(function)
    def cached(*args: Any) -> Any:
        nonlocal elements
        try:
            return results[args]
        except KeyError:
            result = function(*args)
        except TypeError:  # symbolic sizes are not hashable
            return function(*args)
        if len(results) >= _CACHE_ENTRIES or elements > _CACHE_ELEMENTS:
            results.clear()
            elements = 0
        held = (*args, *(result if type(result) is tuple else [result]))  # `Sizes` holds no cut
        elements += sum(len(each.pattern) for each in held if isinstance(each, Cut))
        results[args] = result
        return result

    return cached  # type: ignore[return-value]


@_cached
def even(size: int, ranks: int) -> Cut:
    """Returns contiguous shards whose sizes differ by at most one, the larger ones first."""
    return adjacent(*(size // ranks + (r < size % ranks) for r in range(ranks)))


def aligned_sizes(size: int, ranks: int) -> list[int]:
    """Returns the shard sizes for a weight's axis, the larger ones first.

    On a long axis they are multiples of 8, except for one that takes the remainder. On a short axis they are `even`.
    """
    unit = _MULTIPLE if size >= _LEAST_ALIGNED * ranks else 1
    units, remainder = divmod(size, unit)
    sizes = [(units // ranks + (r < units % ranks)) * unit for r in range(ranks)]
    sizes[units % ranks] += remainder
    return sizes


def aligned(size: int, ranks: int) -> Cut:
    return adjacent(*aligned_sizes(size, ranks))


@_cached
def adjacent(*counts: int) -> Cut:
    """Returns contiguous shards of the given sizes."""
    block = math.gcd(*counts) or 1
    return Cut(np.repeat(np.arange(len(counts)), [count // block for count in counts]), len(counts), block)


@_cached
def elements(cut: Cut, per_index: int) -> Sizes:
    """Returns how many elements each rank stores, if the tensor has `per_index` elements for each index of the axis."""
    return Sizes(map(operator.mul, cut.counts, [per_index] * cut.ranks))


@_cached
def between(cut: Cut, start: int, stop: int) -> Cut:
    start, stop = int(start), int(stop)
    if start == stop:
        return Cut([], cut.ranks)
    step, period = math.gcd(start, stop, cut.block), len(cut.pattern) * cut.block
    tiles = (stop - start) // period if (stop - start) % period == 0 else 1
    indices = np.arange(start, start + (stop - start) // tiles, step)
    return Cut(cut.pattern[indices // cut.block % len(cut.pattern)], cut.ranks, step, tiles)


@_cached
def joined(*cuts: Cut) -> Cut:
    block = math.gcd(*(cut.block for cut in cuts))
    parts = [np.tile(np.repeat(cut.pattern, cut.block // block), cut.tiles) for cut in cuts]
    return Cut(np.concatenate(parts), cuts[0].ranks, block)


@_cached
def coarsened(cut: Cut, factor: int) -> Cut | None:
    """Returns the cut of groups of `factor` adjacent indices, or None if a group is split between ranks."""
    return Cut(cut.pattern, cut.ranks, cut.block // int(factor), cut.tiles) if cut.block % factor == 0 else None


@_cached
def widened(cut: Cut, factor: int) -> Cut:
    """Returns the cut with `factor` adjacent indices in place of each index."""
    return Cut(cut.pattern, cut.ranks, cut.block * int(factor), cut.tiles)


@_cached
def tiled(cut: Cut, times: int) -> Cut:
    return Cut(cut.pattern, cut.ranks, cut.block, cut.tiles * int(times))


@_cached
def reshaped(cut: Cut, axis: int, old: tuple[int, ...], new: tuple[int, ...]) -> tuple[int, Cut] | None:
    """Returns the sharded axis and its cut after a reshape, or None if no single axis decides an element's owner."""
    block, inner = cut.block * math.prod(old[axis + 1 :]), 1  # both count elements of the tensor
    period = block * len(cut.pattern)
    for candidate in reversed(range(len(new))):
        outer = inner * new[candidate]
        if block % inner == 0 and outer % period == 0:
            return candidate, Cut(cut.pattern, cut.ranks, int(block // inner), int(outer // period))
        inner = outer
    return None
