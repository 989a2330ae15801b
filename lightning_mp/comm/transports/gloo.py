"""The transport over gloo, for CPU tensors and for the hosts' own traffic beside NCCL.

gloo ends the process if the ranks' sizes differ, so the ranks compare their headers in the store before any data moves.
Small collectives are sent as *messages*: each rank sends its header and tensor to all others, which takes one round
where gloo's all-reduce takes several. If the history predicts that a message of some size comes next, every rank sends
one of that size and skips the store. A rank that is doing something else sends its header and zeros.
"""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_mp.comm.headers import HEADER_BYTES
from lightning_mp.comm.health import Health
from lightning_mp.comm.transports.base import HALVES, Sizes, Wait, as_bytes
from lightning_mp.comm.transports.torch_distributed import TorchDistributed

_KEYS = 256  # the keys in the store, which are used in turn
_MOST_RANKS, _SMALL_BYTES = 8, 256 << 10  # the limits for messages; the bytes are summed over the ranks
_PAIR_BYTES = 2 << 20  # between two ranks, a message sends no more than an all-reduce does
_REMEMBERED = 8192  # the most header pairs that the predictor keeps


class _SizePredictor:
    """Predicts the next message's size if the last two headers were twice followed by it. All ranks predict alike."""

    def __init__(self) -> None:
        self._last = (b"", b"")
        self._seen: dict[tuple[bytes, bytes], tuple[int | None, bool]] = {}

    def advance(self, header: bytes, size: int | None) -> int | None:
        """Records a collective, and returns the size that was predicted for it. None stands for "not a message"."""
        before, is_steady = self._seen.get(self._last, (None, False))
        if len(self._seen) > _REMEMBERED:
            self._seen.clear()
        self._seen[self._last], self._last = (size, size == before), (self._last[1], header)
        return before if is_steady else None


class Gloo(TorchDistributed):
    blocks_host = True

    def __init__(self, group: dist.ProcessGroup, health: Health, name: str) -> None:
        super().__init__(group, health)
        self._name = name  # the same on all members; it prefixes their keys in the store
        self._visits, self._agreed = 0, [b""] * _KEYS  # the visits to the store so far, and each key's last value
        self._predictor = _SizePredictor()
        self._pending: Wait | None = None  # a message whose headers are still to be compared

    def close(self) -> None:
        super().close()
        self._pending = None

    def meet(self, header: bytes) -> None:
        self._agree(header, None)

    def start_all_reduce(self, header: bytes, tensor: Tensor) -> Wait:
        if not self._is_small(tensor.nbytes, tensor):
            return super().start_all_reduce(header, tensor)

        def add(payloads: list[Tensor]) -> None:
            first, *others = (each.view(tensor.dtype) for each in payloads)
            total = first.to(torch.float32 if tensor.dtype in HALVES else tensor.dtype, copy=True)
            for term in others:  # in the same order, and so to the same bits, on every rank
                total += term
            tensor.view(-1).copy_(total)

        return self._start_message(header, as_bytes(tensor), add)

    def start_all_gather(self, header: bytes, tensor: Tensor, out: Tensor, counts: Sizes) -> Wait:
        width = tensor.element_size()
        most = counts.largest * width
        if self._size == 2 and most > _SMALL_BYTES:
            shards = out.split_with_sizes(list(counts))
            wait = self._start_swap(header, tensor, shards[1 - self._rank])
            shards[self._rank].copy_(tensor.view(-1))
            return wait
        if not self._is_small(most, tensor):
            return super().start_all_gather(header, tensor, out, counts)

        def join(payloads: list[Tensor]) -> None:
            torch.cat([each[: count * width] for each, count in zip(payloads, counts)], out=as_bytes(out))

        padded = torch.nn.functional.pad(as_bytes(tensor), (0, most - tensor.nbytes))
        return self._start_message(header, padded, join)

    def start_reduce_scatter(self, header: bytes, tensor: Tensor, out: Tensor, counts: Sizes) -> Wait:
        """Avoids gloo's own reduce-scatter, which is an all-reduce and sends twice as much."""
        if self._size > 2:
            return self._start_adding_terms(header, tensor, out, counts)
        shards = tensor.view(-1).split_with_sizes(list(counts))
        wait = self._start_swap(header, shards[1 - self._rank], out)

        def wait_and_add() -> None:
            wait()
            out.add_(shards[self._rank])

        return wait_and_add

    def _start_swap(self, header: bytes, sent: Tensor, received: Tensor) -> Wait:
        """Exchanges tensors between two ranks, without a copy on either."""
        sizes = ([each.nbytes * (rank != self._rank) for rank in range(2)] for each in (received, sent))
        return self._start(header, dist.all_to_all_single, as_bytes(received), as_bytes(sent), *sizes)

    def _is_small(self, size: int, tensor: Tensor) -> bool:
        most = _PAIR_BYTES if self._size == 2 else _SMALL_BYTES // self._size
        return tensor.is_cpu and self._size <= _MOST_RANKS and 0 < size <= most

    def _start_message(self, header: bytes, payload: Tensor, use: Callable[[list[Tensor]], None]) -> Wait:
        """Sends `payload` to all ranks. Finishing the collective calls `use` with all ranks' payloads."""
        self._agree(header, len(payload))
        receive = self._send(header, payload)
        self._pending = message = lambda: use(receive())
        return lambda: self._finish_message() if self._pending is message else None

    def _finish_message(self) -> None:
        message, self._pending = self._pending, None
        if message is not None:
            message()

    def _agree(self, header: bytes, size: int | None) -> None:
        """Makes it safe to start the collective. `size` is that of its message, or None if it is not a message."""
        self._finish_message()
        expected = self._predictor.advance(header, size)
        if expected is None:
            self._visit_store(header)
        elif expected != size:
            self._send(header, torch.zeros(expected, dtype=torch.uint8, device="cpu"))()

    def _send(self, header: bytes, payload: Tensor) -> Callable[[], list[Tensor]]:
        """Sends a message. The returned function waits, compares the headers, and returns all ranks' payloads."""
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
                    self._health.fail_on_mismatch(header, theirs)
            messages.insert(self._rank, message)
            return [each[HEADER_BYTES:] for each in messages]

        return receive

    def _visit_store(self, header: bytes) -> None:
        """Compares headers in the store. The first rank to arrive writes its header, and the others read it.

        The ranks wait for each other only before the keys are reused, so that none overwrites an unread header.
        """
        slot, mine = self._visits % _KEYS, b"%s%d" % (header, self._visits)
        self._visits += 1
        first = self._health.store.call("compare_set", f"{self._name}/{slot}", self._agreed[slot], mine)
        if first is None:
            self._health.fail_on_abort(header)
        if first != mine:
            self._health.fail_on_mismatch(header, first[:HEADER_BYTES])
        self._agreed[slot] = mine
        if slot == _KEYS - 1:
            self._launch(header, dist.all_reduce, torch.zeros(1, dtype=torch.uint8, device="cpu"))()
