"""Which rank owns each index of an axis. Pure data, with no communication."""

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
_CACHE_ENTRIES, _CACHE_ELEMENTS = 4096, 1 << 20  # for each cached function; the elements are those of the patterns
_MULTIPLE = 8  # of half-precision numbers, the 16 bytes that a GPU's fast matrix products read at once
_LEAST_ALIGNED = 512  # indices for each rank, from which such multiples leave the ranks within 2% of each other


class Cut:
    """A rank stores the indices that it owns, in ascending order. Equal cuts are one object.

    The owners are `pattern`, with each entry repeated `block` times, and all of that `tiles` times over. So the cut of
    a flattened activation takes no more room than that of its features.
    """

    _known: weakref.WeakValueDictionary[tuple, "Cut"] = weakref.WeakValueDictionary()
    pattern: np.ndarray
    block: int  # as large as can be
    tiles: int  # likewise
    ranks: int
    size: int
    counts: Sizes
    spread: bool  # more than one rank owns something
    complete: bool  # every rank does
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
        """The start and stop of each run of indices that `rank` owns."""
        edges, owners = self.runs
        own = np.flatnonzero(owners == rank)
        return list(zip(edges[own].tolist(), edges[own + 1].tolist()))

    @property
    def ranges(self) -> list[list[tuple[int, int]]]:
        return [self.ranges_of(rank) for rank in range(self.ranks)]

    @cached_property
    def in_order(self) -> bool:
        """Whether the ranks' parts, one after the other, are the whole."""
        return self.tiles == 1 and bool((np.diff(self.pattern) >= 0).all())

    @cached_property
    def _starts(self) -> list[int | None]:
        """For each rank, where its indices begin if they are adjacent."""
        starts: list[int | None] = [0] * self.ranks
        for rank, first, last, count in zip(*_spans(self.pattern)):
            starts[rank] = first * self.block if self.tiles == 1 and last - first + 1 == count else None
        return starts

    def take(self, whole: Tensor, axis: int, rank: int) -> Tensor:
        """A rank's part of `whole`: a view where it can be one."""
        if whole.is_sparse:
            return whole.index_select(axis, torch.from_numpy(np.flatnonzero(self.owners == rank)).to(whole.device))
        start = self._starts[rank]
        if start is not None:
            return whole.narrow(axis, start, self.counts[rank])
        axis %= whole.ndim
        blocks = self._in_blocks(whole, axis, len(self.pattern))
        return blocks.index_select(axis + 1, self._table(rank, whole.device, False)).flatten(axis, axis + 2)

    def put(self, whole: Tensor, axis: int, rank: int, part: Tensor) -> None:
        if self._starts[rank] is not None:
            self.take(whole, axis, rank).copy_(part)
            return
        axis, table = axis % whole.ndim, self._table(rank, whole.device, False)
        blocks = self._in_blocks(whole, axis, len(self.pattern))
        blocks.index_copy_(axis + 1, table, self._in_blocks(part, axis, len(table)))

    def _in_blocks(self, tensor: Tensor, axis: int, blocks: int) -> Tensor:
        return tensor.unflatten(axis, (self.tiles, blocks, self.block))

    def positions(self, indices: Tensor, rank: int) -> Tensor:
        """Where the rank stores each of `indices`, or -1. An index out of range is an error, as on one device."""
        return self._table(rank, indices.device, True).index_select(0, indices.reshape(-1)).view(indices.shape)

    def position(self, index: int, rank: int) -> int:
        """How many indices below `index` the rank owns."""
        start = self._starts[rank]
        if start is not None:
            return min(max(index - start, 0), self.counts[rank])
        blocks, inside = divmod(index, self.block)
        tiles, place = divmod(blocks, len(self.pattern))
        before = int(np.count_nonzero(self.pattern[:place] == rank)) * self.block
        return tiles * self.counts[rank] // self.tiles + before + (inside if self.owner(index) == rank else 0)

    def _table(self, rank: int, device: torch.device, inverse: bool) -> Tensor:
        """The rank's places in the pattern, or with `inverse` where it stores each index of the axis."""
        key = (rank, device, inverse)
        if in_fake_mode() or key not in self._tables:
            mine = (self.owners if inverse else self.pattern) == rank
            table = np.where(mine, mine.cumsum() - 1, -1) if inverse else np.flatnonzero(mine)
            if in_fake_mode():  # a constant of the graph that is being traced
                return torch.tensor(table.tolist(), dtype=torch.int64, device=device)
            with torch.inference_mode(False), unrecorded():
                self._tables[key] = torch.from_numpy(table).to(device)
        return self._tables[key]


def _spans(pattern: np.ndarray) -> tuple[list[int], ...]:
    """The ranks in the pattern, and for each its first place, its last place and its number of places."""
    ranks, firsts, counts = np.unique(pattern, return_index=True, return_counts=True)
    lasts = len(pattern) - 1 - np.unique(pattern[::-1], return_index=True)[1]
    return tuple(each.tolist() for each in (ranks, firsts, lasts, counts))


def _shortest(pattern: np.ndarray, block: int, tiles: int) -> tuple[np.ndarray, int, int]:
    """The same owners, with the shortest pattern."""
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
    """A cache that starts afresh when it is full. Lengths that change in every step must not make it grow."""
    results: dict[tuple, Any] = {}
    elements = 0

    @functools.wraps(function)
    def cached(*args: Any) -> Any:
        nonlocal elements
        try:
            return results[args]
        except KeyError:
            result = function(*args)
        except TypeError:  # a compiler's symbols have no hash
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
    """Adjacent ranges whose sizes differ by one at most, the longer ones first."""
    return adjacent(*(size // ranks + (r < size % ranks) for r in range(ranks)))


def aligned_sizes(size: int, ranks: int) -> list[int]:
    """The ranks' shares of a weight's axis, the larger ones first.

    On a long axis they are multiples of 8, but for one that takes the remainder. On a short one they are `even`.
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
    """Adjacent ranges of these sizes."""
    block = math.gcd(*counts) or 1
    return Cut(np.repeat(np.arange(len(counts)), [count // block for count in counts]), len(counts), block)


@_cached
def elements(cut: Cut, per_index: int) -> Sizes:
    """How many elements each rank stores of a tensor that has `per_index` for each index."""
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
    """The cut of groups of `factor` adjacent indices, if no group is divided."""
    return Cut(cut.pattern, cut.ranks, cut.block // int(factor), cut.tiles) if cut.block % factor == 0 else None


@_cached
def widened(cut: Cut, factor: int) -> Cut:
    """With `factor` adjacent indices in place of each."""
    return Cut(cut.pattern, cut.ranks, cut.block * int(factor), cut.tiles)


@_cached
def tiled(cut: Cut, times: int) -> Cut:
    return Cut(cut.pattern, cut.ranks, cut.block, cut.tiles * int(times))


@_cached
def reshaped(cut: Cut, axis: int, old: tuple[int, ...], new: tuple[int, ...]) -> tuple[int, Cut] | None:
    """The axis and cut after a reshape, if the owner of an element still depends on one axis alone."""
    block, inner = cut.block * math.prod(old[axis + 1 :]), 1  # in elements of the tensor
    period = block * len(cut.pattern)
    for candidate in reversed(range(len(new))):
        outer = inner * new[candidate]
        if block % inner == 0 and outer % period == 0:
            return candidate, Cut(cut.pattern, cut.ranks, int(block // inner), int(outer // period))
        inner = outer
    return None
