"""The interface of a transport."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

HEADER_BYTES = 128
HALVES = (torch.float16, torch.bfloat16)
Wait = Callable[[], None]
Counts = Sequence[Sequence[int]]  # [sender][receiver], in elements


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
    def all_gather(self, header: bytes, tensor: Tensor, out: Tensor, counts: Sequence[int]) -> None: ...

    @abstractmethod
    def all_to_all(self, header: bytes, tensor: Tensor, out: Tensor, counts: Counts) -> None: ...

    def reduce_scatter(self, header: bytes, tensor: Tensor, out: Tensor, counts: Sequence[int]) -> None:
        """Unless a transport knows better, each rank gets all ranks' terms of its share, and adds them up."""
        terms = out.new_empty(len(counts), out.numel())
        self.all_to_all(header, tensor, terms, [counts] * len(counts))
        torch.sum(terms, 0, out=out)
