"""The interface of a transport."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

HALVES = (torch.float16, torch.bfloat16)
Wait = Callable[[], None]  # finishes a collective that has been started


class Counts(NamedTuple):
    """The element counts of an all-to-all, as one rank sees them. All ranks give the same `largest` and `total`."""

    sent: Sequence[int]  # to each rank
    received: Sequence[int]  # from each rank
    largest: int  # the most that any rank sends to any one rank
    total: int  # what all ranks send


class Sizes(tuple[int, ...]):
    """The number of elements on each rank. Code that iterates over `runs` costs the same on any number of ranks."""

    @classmethod
    def of(cls, counts: Sequence[int]) -> "Sizes":
        return counts if isinstance(counts, cls) else cls(counts)

    @cached_property
    def runs(self) -> tuple[tuple[int, int], ...]:
        """Pairs each size with the number of adjacent ranks that have it. An even split has at most two such runs."""
        return tuple((size, len(list(ranks))) for size, ranks in groupby(self))

    @cached_property
    def total(self) -> int:
        return sum(self)

    @cached_property
    def largest(self) -> int:
        return max(self)


def done() -> None:
    """Does nothing. It is the `Wait` of a collective that has already finished."""


def as_bytes(tensor: Tensor) -> Tensor:
    """Views a dense tensor as its bytes, in memory order. Backends lack some dtypes, and copying needs none."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


class Transport(ABC):
    """Runs collectives on contiguous tensors. Ranks whose headers differ get a `RankError`; see `headers.py`.

    A `start_` method returns a function that must be called before the result is used. A transport that cannot work in
    the background finishes at once, and returns `done`.
    """

    is_shared_memory = False

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def meet(self, header: bytes) -> None:
        """Compares the headers, and moves no data."""

    @abstractmethod
    def start_all_reduce(self, header: bytes, tensor: Tensor) -> Wait:
        """Sums the ranks' tensors in place."""

    @abstractmethod
    def broadcast(self, header: bytes, tensor: Tensor, source: int) -> None: ...

    @abstractmethod
    def start_all_gather(self, header: bytes, tensor: Tensor, out: Tensor, counts: Sizes) -> Wait:
        """Concatenates the ranks' tensors into `out`."""

    @abstractmethod
    def start_reduce_scatter(self, header: bytes, tensor: Tensor, out: Tensor, counts: Sizes) -> Wait:
        """Writes this rank's shard of the sum of the ranks' tensors into `out`."""

    @abstractmethod
    def all_to_all(self, header: bytes, tensor: Tensor, out: Tensor, counts: Counts) -> None: ...

    def gather_bytes(self, header: bytes, mine: bytes, counts: Sizes) -> bytes:
        """Returns all ranks' bytes, concatenated. `counts` says how many each rank has, which is at least one."""
        everything = torch.empty(counts.total, dtype=torch.uint8, device="cpu")
        self.start_all_gather(header, torch.frombuffer(bytearray(mine), dtype=torch.uint8), everything, counts)()
        return everything.numpy().tobytes()

    def broadcast_buffer(self, header: bytes, buffer: bytearray | memoryview, source: int) -> None:
        self.broadcast(header, torch.frombuffer(buffer, dtype=torch.uint8), source)
