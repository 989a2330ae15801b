"""A set of ranks that exchange tensors and objects, whichever transport carries them."""

import pickle
import zlib
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_mp.comm.health import Health, RankError
from lightning_mp.comm.shared_memory import SharedMemory
from lightning_mp.comm.threads import SEVERAL_THREADS, Callers
from lightning_mp.comm.transport import HEADER_BYTES, Counts, Transport, Wait

_FIRST_BROADCAST, _FIRST_GATHER = 16 << 10, 256  # bytes of an object that travel with its length, in one exchange


@lru_cache(maxsize=4096)
def _header(what: str, shape: object, dtype: torch.dtype | None, history: int) -> bytes:
    text = (what if dtype is None else f"{what} {shape} {str(dtype).removeprefix('torch.')}").encode()
    return b"%s#%08x" % (text[: HEADER_BYTES - 9].ljust(HEADER_BYTES - 9), zlib.crc32(text, history))


def _done() -> None:
    pass


class Group:
    """Every method is collective. `what` names the exchange, in the check that the ranks agree and in its error."""

    def __init__(self, rank: int, size: int, health: Health) -> None:
        self.rank, self.size = rank, size
        self.exchanges = 0  # of activations, weights and gradients,
        self.elements = self.bytes = 0  # and what this rank contributed to them
        self.own_samples = False  # the layerwise hybrid: whole tensors differ between the ranks
        self._callers = Callers()
        self.connect(health)

    def connect(
        self,
        health: Health,
        process_group: dist.ProcessGroup | None = None,
        host: Transport | None = None,
        device: Transport | None = None,
        within: Sequence["Group"] = (),
    ) -> None:
        """Give the group its transports. It gets new ones after a failure."""
        self.health, self.process_group, self.host, self._device = health, process_group, host, device
        # Subgroups. A collective checks its tag on these first, so that a rank stuck in one gets an error.
        self._within = within
        self._history = 0  # of exchanges between devices, which the next one between hosts compares

    def disconnect(self) -> None:
        for transport in (self.host, self._device):
            if transport is not None:
                transport.close()
        self.health.broken = True
        self.connect(self.health)

    def __deepcopy__(self, memo: dict) -> Self:
        return self

    def shares_memory(self, tensor: Tensor) -> bool:
        return tensor.is_cpu and isinstance(self.host, SharedMemory)

    def meet(self, what: str) -> None:
        """Check that all ranks are at the same point. It need not wait for them."""
        if self.size > 1:
            self._call("meet", what, None, None)

    def barrier(self, what: str) -> None:
        self.gather_objects(None, what)

    def start_sum(self, tensor: Tensor, what: str) -> Wait:
        """Sum a contiguous tensor in place. Call the result before using the tensor."""
        if self.size == 1:
            return _done
        self._count(tensor)
        wait = self._call("start_sum", what, tuple(tensor.shape), tensor)
        return lambda: self._guarded(wait)

    def sum_(self, tensor: Tensor, what: str) -> Tensor:
        self.start_sum(tensor, what)()
        return tensor

    def broadcast_(self, tensor: Tensor, source: int, what: str) -> None:
        if self.size > 1:
            target = tensor.detach()
            dense = _dense(target)
            self._call("broadcast", what, tuple(tensor.shape), dense, source)
            if dense is not target and self.rank != source:
                target.copy_(dense)

    def all_gather(self, tensor: Tensor, counts: Sequence[int], what: str) -> Tensor:
        """All ranks' elements, one after the other. `counts` says how many each has."""
        self._count(tensor)
        return self._all_gather(tensor, counts, what)

    def all_to_all(self, tensor: Tensor, counts: Counts, what: str) -> Tensor:
        """`tensor` holds the elements for each rank in turn, and the result those from each rank."""
        self._count(tensor)
        out = tensor.new_empty(sum(row[self.rank] for row in counts))
        self._call("all_to_all", what, sum(map(sum, counts)), _dense(tensor), out, counts)
        return out

    def broadcast_bytes(self, payload: bytes, source: int, what: str) -> bytes:
        if self.size == 1:
            return payload
        first = _with_length(payload if self.rank == source else b"", _FIRST_BROADCAST)
        self.broadcast_(torch.frombuffer(first, dtype=torch.uint8), source, what)
        length = int.from_bytes(first[:8], "little")
        rest = bytearray(payload[_FIRST_BROADCAST:] if self.rank == source else max(length - _FIRST_BROADCAST, 0))
        if rest:
            self.broadcast_(torch.frombuffer(rest, dtype=torch.uint8), source, what)
        return bytes(first[8 : 8 + length] + rest)

    def broadcast_object(self, value: Any, source: int, what: str) -> Any:
        if self.rank != source:
            return pickle.loads(self.broadcast_bytes(b"", source, what))
        if self.size > 1:
            self.broadcast_bytes(pickle.dumps(value), source, what)
        return value

    def gather_objects(self, value: Any, what: str) -> list[Any]:
        if self.size == 1:
            return [value]
        payload = pickle.dumps(value)
        firsts = self._gather_bytes(_with_length(payload, _FIRST_GATHER), [8 + _FIRST_GATHER] * self.size, what)
        lengths = [int.from_bytes(first[:8], "little") for first in firsts]
        rests = [b""] * self.size
        if max(lengths) > _FIRST_GATHER:  # a byte more, since a buffer cannot be empty
            counts = [max(length - _FIRST_GATHER, 0) + 1 for length in lengths]
            rests = self._gather_bytes(bytearray(payload[_FIRST_GATHER:] + b"."), counts, what)
        return [pickle.loads((first[8:] + rest)[:length]) for first, rest, length in zip(firsts, rests, lengths)]

    def _gather_bytes(self, mine: bytearray, counts: list[int], what: str) -> list[bytes]:
        everything = self._all_gather(torch.frombuffer(mine, dtype=torch.uint8), counts, what)
        return [part.numpy().tobytes() for part in everything.split(counts)]

    def _all_gather(self, tensor: Tensor, counts: Sequence[int], what: str) -> Tensor:
        assert tensor.numel() == counts[self.rank]
        out = tensor.new_empty(sum(counts))
        self._call("all_gather", what, tuple(counts), _dense(tensor), out, counts)
        return out

    def _count(self, tensor: Tensor) -> None:
        if tensor.is_floating_point() or tensor.is_complex():
            self.exchanges += 1
            self.elements += tensor.numel()
            self.bytes += tensor.nbytes

    def _call(self, method: str, what: str, shape: object, tensor: Tensor | None, *args: object) -> Any:
        if self.health.broken:
            raise RankError(f"Cannot run '{what}': the ranks are out of step since a failure ({self.health.cause}).")
        thread = self._callers.tag()
        if thread is None:
            self.health.fail(SEVERAL_THREADS)
        what += thread
        for group in self._within:
            group.meet(what)
        header = _header(what, shape, None if tensor is None else tensor.dtype, self._history)
        if tensor is None or tensor.is_cpu:
            transport, self._history = self.host, 0
        else:
            transport, self._history = self._device, zlib.crc32(header)
        return self._guarded(getattr(transport, method), header, *(() if tensor is None else (tensor, *args)))

    def _guarded(self, function: Callable, *args: object) -> Any:
        if not self._callers.busy.acquire(blocking=False):
            self.health.fail(SEVERAL_THREADS)
        try:
            return function(*args)
        except BaseException:
            self.health.broken = True
            raise
        finally:
            self._callers.busy.release()


def _dense(tensor: Tensor) -> Tensor:
    """Transports read raw memory, which lazy conjugates, negatives and zeros do not have."""
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.resolve_conj().resolve_neg().contiguous()


def _with_length(payload: bytes, room: int) -> bytearray:
    return bytearray(len(payload).to_bytes(8, "little") + payload[:room].ljust(room))
