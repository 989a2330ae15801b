"""The interface of a transport."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

HEADER_BYTES = 128
HALVES = (torch.float16, torch.bfloat16)
Wait = Callable[[], None]


class Counts(NamedTuple):
    """The elements of an all-to-all, as one rank sees them. All ranks give the same `largest` and `total`."""

    sent: Sequence[int]  # to each rank
    received: Sequence[int]  # from each rank
    largest: int  # the most that any rank sends to any one rank
    total: int  # what all ranks send


class Sizes(tuple[int, ...]):
    """How many elements each rank has. Code that goes through its `runs` costs the same on any number of ranks."""

    @classmethod
    def of(cls, counts: Sequence[int]) -> "Sizes":
        return counts if isinstance(counts, cls) else cls(counts)

    @cached_property
    def runs(self) -> tuple[tuple[int, int], ...]:
        """Each size, with the number of adjacent ranks that have it. An even split has at most two."""
        return tuple((size, len(list(ranks))) for size, ranks in groupby(self))

    @cached_property
    def total(self) -> int:
        return sum(self)

    @cached_property
    def largest(self) -> int:
        return max(self)


def done() -> None:
    """The `Wait` of a collective that has ended."""


def as_bytes(tensor: Tensor) -> Tensor:
    """Those of a tensor without gaps, in the order of its memory. Backends lack some dtypes, and none is needed."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


class Transport(ABC):
    """Moves contiguous tensors. `header` describes the collective; ranks whose headers differ get a `RankError`."""

    is_shared_memory = False

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def meet(self, header: bytes) -> None:
        """Compare the headers, and move nothing."""

    @abstractmethod
    def start_all_reduce(self, header: bytes, tensor: Tensor) -> Wait:
        """Sum in place. The tensor is ready once the result has been called."""

    @abstractmethod
    def broadcast(self, header: bytes, tensor: Tensor, source: int) -> None: ...

    @abstractmethod
    def start_all_gather(self, header: bytes, tensor: Tensor, out: Tensor, counts: Sizes) -> Wait:
        """A transport that has no background does it all at once, and returns `done`."""

    @abstractmethod
    def start_reduce_scatter(self, header: bytes, tensor: Tensor, out: Tensor, counts: Sizes) -> Wait:
        """Likewise."""

    @abstractmethod
    def all_to_all(self, header: bytes, tensor: Tensor, out: Tensor, counts: Counts) -> None: ...

    def gather_bytes(self, header: bytes, mine: bytes, counts: Sizes) -> bytes:
        """All ranks' bytes, one after the other. `counts` says how many each has, which is at least one."""
        everything = torch.empty(counts.total, dtype=torch.uint8, device="cpu")
        self.start_all_gather(header, torch.frombuffer(bytearray(mine), dtype=torch.uint8), everything, counts)()
        return everything.numpy().tobytes()

    def broadcast_buffer(self, header: bytes, buffer: bytearray | memoryview, source: int) -> None:
        self.broadcast(header, torch.frombuffer(buffer, dtype=torch.uint8), source)
