"""The transport between hosts, and the host's beside NCCL. gloo ends the process if the ranks' sizes differ.

So the ranks compare their headers before any data moves, in the store. But small collectives are *messages*: each rank
sends its tensor to all others, which takes gloo one round where its own all-reduce takes several. If what came before
says that a message of some size is next, every rank sends one of that size, with its header in it. That spares the
store. A rank that has something else to do sends its header and a blank.
"""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_mp.comm.health import Health, described
from lightning_mp.comm.transports.base import HALVES, HEADER_BYTES, Sizes, Wait, as_bytes
from lightning_mp.comm.transports.torch_distributed import TorchDistributed

_KEYS = 256  # of the store, which are used in turn
_MOST_RANKS, _SMALL_BYTES = 8, 256 << 10  # for messages; the bytes are those of all ranks
_PAIR_BYTES = 2 << 20  # between two ranks, a message sends no more than an all-reduce does
_REMEMBERED = 8192


class _Forecast:
    """The size of the next message, if twice the same has followed the last two headers. All ranks have the same."""

    def __init__(self) -> None:
        self._last = (b"", b"")
        self._seen: dict[tuple[bytes, bytes], tuple[int | None, bool]] = {}

    def advance(self, header: bytes, size: int | None) -> int | None:
        """Returns the forecast for this collective, which is a message of `size` or else none."""
        before, is_steady = self._seen.get(self._last, (None, False))
        if len(self._seen) > _REMEMBERED:
            self._seen.clear()
        self._seen[self._last], self._last = (size, size == before), (self._last[1], header)
        return before if is_steady else None


class Gloo(TorchDistributed):
    blocks_host = True

    def __init__(self, group: dist.ProcessGroup, health: Health, store: dist.Store) -> None:
        super().__init__(group, health)
        self._store, self._visits, self._agreed = store, 0, [b""] * _KEYS
        self._forecast = _Forecast()
        self._pending: Wait | None = None  # a message whose headers are still to be compared

    def close(self) -> None:
        super().close()
        self._pending = None

    def meet(self, header: bytes) -> None:
        self._agree(header, None)

    def start_all_reduce(self, header: bytes, tensor: Tensor) -> Wait:
        if not self._is_small(tensor.nbytes, tensor):
            return super().start_all_reduce(header, tensor)

        def add(everyones: list[Tensor]) -> None:
            first, *others = (each.view(tensor.dtype) for each in everyones)
            total = first.to(torch.float32 if tensor.dtype in HALVES else tensor.dtype, copy=True)
            for term in others:  # in the same order, and so to the same bits, on every rank
                total += term
            tensor.view(-1).copy_(total)

        return self._start_message(header, as_bytes(tensor), add)

    def start_all_gather(self, header: bytes, tensor: Tensor, out: Tensor, counts: Sizes) -> Wait:
        width = tensor.element_size()
        most = counts.largest * width
        if self._size == 2 and most > _SMALL_BYTES:
            parts = out.split_with_sizes(list(counts))
            wait = self._start_swap(header, tensor, parts[1 - self._rank])
            parts[self._rank].copy_(tensor.view(-1))
            return wait
        if not self._is_small(most, tensor):
            return super().start_all_gather(header, tensor, out, counts)

        def join(everyones: list[Tensor]) -> None:
            torch.cat([each[: count * width] for each, count in zip(everyones, counts)], out=as_bytes(out))

        padded = torch.nn.functional.pad(as_bytes(tensor), (0, most - tensor.nbytes))
        return self._start_message(header, padded, join)

    def start_reduce_scatter(self, header: bytes, tensor: Tensor, out: Tensor, counts: Sizes) -> Wait:
        """gloo's own is an all-reduce, which sends twice as much."""
        if self._size > 2:
            return self._start_adding_terms(header, tensor, out, counts)
        parts = tensor.view(-1).split_with_sizes(list(counts))
        wait = self._start_swap(header, parts[1 - self._rank], out)

        def wait_and_add() -> None:
            wait()
            out.add_(parts[self._rank])

        return wait_and_add

    def _start_swap(self, header: bytes, sent: Tensor, received: Tensor) -> Wait:
        """Between two ranks, with no copy on either."""
        sizes = ([each.nbytes * (rank != self._rank) for rank in range(2)] for each in (received, sent))
        return self._start(header, dist.all_to_all_single, as_bytes(received), as_bytes(sent), *sizes)

    def _is_small(self, size: int, tensor: Tensor) -> bool:
        most = _PAIR_BYTES if self._size == 2 else _SMALL_BYTES // self._size
        return tensor.is_cpu and self._size <= _MOST_RANKS and 0 < size <= most

    def _start_message(self, header: bytes, payload: Tensor, use: Callable[[list[Tensor]], None]) -> Wait:
        self._agree(header, len(payload))
        receive = self._send(header, payload)
        self._pending = message = lambda: use(receive())
        return lambda: self._finish_message() if self._pending is message else None

    def _finish_message(self) -> None:
        message, self._pending = self._pending, None
        if message is not None:
            message()

    def _agree(self, header: bytes, size: int | None) -> None:
        """On return, the ranks can start this collective. It is a message of `size`, or else none."""
        self._finish_message()
        expected = self._forecast.advance(header, size)
        if expected is None:
            self._visit_store(header)
        elif expected != size:
            self._send(header, torch.zeros(expected, dtype=torch.uint8, device="cpu"))()

    def _send(self, header: bytes, payload: Tensor) -> Callable[[], list[Tensor]]:
        """The result waits, compares the headers, and returns all ranks' payloads."""
        message = torch.cat([torch.frombuffer(bytearray(header), dtype=torch.uint8), payload])
        length, peers = len(message), self._size - 1
        received, sizes = message.new_empty(peers * length), [length * (r != self._rank) for r in range(self._size)]
        sent = message if peers == 1 else message.repeat(peers)
        wait = self._launch(header, dist.all_to_all_single, received, sent, sizes, sizes)

        def receive() -> list[Tensor]:
            wait()
            messages = list(received.split(length))
            for theirs in (each[:HEADER_BYTES].numpy().tobytes() for each in messages):
                if theirs != header:
                    self._health.out_of_step(header, theirs)
            messages.insert(self._rank, message)
            return [each[HEADER_BYTES:] for each in messages]

        return receive

    def _visit_store(self, header: bytes) -> None:
        """The first rank to arrive writes its header, and the others compare theirs with it.

        The ranks wait for each other only before the keys are used again, so that none overwrites an unread header.
        """
        slot, mine = self._visits % _KEYS, b"%s%d" % (header, self._visits)
        self._visits += 1
        try:
            first = self._store.compare_set(str(slot), self._agreed[slot], mine)  # type: ignore[arg-type]
        except RuntimeError as error:
            self._health.lose_store(error)
            self._health.fail(self._health.why_aborted(described(header)))
        if first != mine:
            self._health.out_of_step(header, first[:HEADER_BYTES])
        self._agreed[slot] = mine
        if slot == _KEYS - 1:
            self._launch(header, dist.all_reduce, torch.zeros(1, dtype=torch.uint8, device="cpu"))()
