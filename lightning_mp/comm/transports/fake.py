"""A transport for the first rank of a group whose other ranks do not exist. It assumes that they hold equal values."""

from collections import Counter
from collections.abc import Sequence

from torch import Tensor

from lightning_mp.comm.transports.base import Counts, Transport, Wait, done


class FakeTransport(Transport):
    """Counts what a real transport would send. It accepts meta tensors too."""

    def __init__(self, size: int, is_shared_memory: bool = False) -> None:
        self._size, self.is_shared_memory = size, is_shared_memory
        self.calls = 0
        self.sent = Counter[str]()  # bytes, by the kind of collective

    def close(self) -> None:
        pass

    def meet(self, header: bytes) -> None:
        self.calls += 1

    def start_all_reduce(self, header: bytes, tensor: Tensor) -> Wait:
        self._count("all_reduce", tensor)
        if not tensor.is_meta:
            tensor.detach().mul_(self._size)
        return done

    def broadcast(self, header: bytes, tensor: Tensor, source: int) -> None:
        self._count("broadcast", tensor)

    def start_all_gather(self, header: bytes, tensor: Tensor, out: Tensor, counts: Sequence[int]) -> Wait:
        self._count("all_gather", tensor)
        _fill(out, counts, tensor)
        return done

    def all_to_all(self, header: bytes, tensor: Tensor, out: Tensor, counts: Counts) -> None:
        self._count("all_to_all", tensor)
        _fill(out, counts.received, tensor)

    def start_reduce_scatter(self, header: bytes, tensor: Tensor, out: Tensor, counts: Sequence[int]) -> Wait:
        self._count("reduce_scatter", tensor)
        if not out.is_meta:
            out.copy_(tensor.view(-1)[: counts[0]] * self._size)
        return done

    def _count(self, kind: str, tensor: Tensor) -> None:
        self.calls += 1
        self.sent[kind] += tensor.nbytes


def _fill(out: Tensor, counts: Sequence[int], own: Tensor) -> None:
    """Fills each rank's section of `out` with the first elements of `own`, and with zeros where those run out."""
    if not out.is_meta:
        for part in out.zero_().view(-1).split(list(counts)):
            part[: own.numel()] = own.view(-1)[: len(part)]
