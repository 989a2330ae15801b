"""The transport for CPU ranks of one host.

Every collective is a series of rounds. In a round each rank fills its slot, posts the round's number, waits until all
ranks have posted it, and reads the others' slots. Each rank alternates between two slots, called sides. Whoever posts
round n + 1 has finished reading round n, so the slot of round n is free again for round n + 2.
"""

import ctypes
import mmap
import os
import platform
import sys
import time
from collections.abc import Sequence
from itertools import accumulate
from typing import BinaryIO

import torch
from torch import Tensor

from lightning_mp.comm import profiling
from lightning_mp.comm.headers import HEADER_BYTES
from lightning_mp.comm.health import Health
from lightning_mp.comm.transports.base import HALVES, Counts, Sizes, Transport, Wait, done

if sys.platform != "win32":
    import fcntl

_CONTROL_BYTES = 64 + 2 * HEADER_BYTES  # a cache line for the round's number, and a header for each slot
_SLOT_BYTES = 256 << 10  # small enough to stay in the cache between the copy and the sum
_SEGMENT_BYTES = 8 << 20
_MOST_VIEWS = 64
_MFD_CLOEXEC = 1
_YIELD_SECONDS, _SLEEP_SECONDS, _CHECK_SECONDS = 0.05, 1e-4, 0.5


def unsupported() -> str | None:
    """Returns why this machine cannot use the transport, if it cannot. Posting relies on x86's ordering of stores."""
    if sys.platform != "linux" or platform.machine() != "x86_64":
        return "it needs Linux on x86-64"
    return None


def _sizes(ranks: int) -> tuple[int, int]:
    """Returns the sizes in bytes of one slot and of the segment."""
    slot = max(min(_SLOT_BYTES, _SEGMENT_BYTES // (2 * ranks)) // (64 * ranks), 1) * 64 * ranks
    return slot, ranks * (_CONTROL_BYTES + 2 * slot)


def create_segment(ranks: int) -> BinaryIO:
    """Creates the shared memory. It has no name in any file system, so even a killed job leaves nothing behind."""
    # conda's builds of Python lack `os.memfd_create`, since they were compiled against an older C library.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"lightning_mp_segment", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    file = os.fdopen(descriptor, "r+b", buffering=0)
    os.posix_fallocate(file.fileno(), 0, _sizes(ranks)[1])  # a lack of memory fails here, not later with SIGBUS
    return file


def address_of(segment: BinaryIO) -> tuple[str, os.stat_result]:
    """Returns the arguments with which the other processes of this host can call `open_segment`."""
    return f"/proc/{os.getpid()}/fd/{segment.fileno()}", os.fstat(segment.fileno())


def open_segment(path: str, status: os.stat_result) -> BinaryIO:
    if not os.path.samestat(os.stat(path), status):  # in another container, that pid names another process
        raise OSError("the ranks cannot see each other's processes")
    return open(path, "r+b", buffering=0)


class SharedMemory(Transport):
    is_shared_memory = True

    def __init__(self, segment: BinaryIO, rank: int, members: Sequence[int], health: Health, timeout: float) -> None:
        self._rank, self._size, self._members = rank, len(members), members
        self._health, self.timeout = health, timeout
        self._slot_bytes, total = _sizes(self._size)
        self._file = segment
        memory = mmap.mmap(self._file.fileno(), total)
        fcntl.lockf(self._file, fcntl.LOCK_EX, 1, rank)  # the kernel releases it when this process ends

        view, ranks = memoryview(memory), range(self._size)
        control = [view[r * _CONTROL_BYTES : (r + 1) * _CONTROL_BYTES] for r in ranks]
        self._posted = [block[:8].cast("q") for block in control]
        self._headers = [[block[64 + side * HEADER_BYTES :][:HEADER_BYTES] for block in control] for side in (0, 1)]
        data = torch.frombuffer(memory, dtype=torch.uint8, offset=self._size * _CONTROL_BYTES)
        self._slots = data.view(2, self._size, self._slot_bytes)
        self._addresses = [[slot.data_ptr() for slot in side] for side in self._slots]
        self._views: dict[tuple, tuple[Tensor, ...]] = {}
        self._peers = [r for r in ranks if r != rank]
        self._round = 0
        self._pending: Wait | None = None

    def close(self) -> None:
        """Drops the views of the segment, which is unmapped once the last of them is gone."""
        self._file.close()
        self._posted, self._headers, self._addresses, self._views, self._pending = [], [], [], {}, None
        self._slots = torch.empty(0)

    def meet(self, header: bytes) -> None:
        self._finish_pending()
        self._exchange(header, 0, 0)

    def start_all_reduce(self, header: bytes, tensor: Tensor) -> Wait:
        """Posts the first round at once, so that a rank that is ahead can work while the others catch up."""
        self._finish_pending()
        fits = tensor.nbytes <= self._slot_bytes
        first, *rest = [tensor] if fits else tensor.view(-1).split(self._slot_bytes // tensor.element_size())
        self._post(header, first.data_ptr(), first.nbytes)

        def finish() -> None:
            self._add(header, first, self._wait(header))
            for chunk in rest:
                self._post(header, chunk.data_ptr(), chunk.nbytes)
                self._add(header, chunk, self._wait(header))

        self._pending = finish
        return self._finish_pending

    def broadcast(self, header: bytes, tensor: Tensor, source: int) -> None:
        self._broadcast(header, tensor.data_ptr(), tensor.nbytes, source)

    def _broadcast(self, header: bytes, address: int, total: int, source: int) -> None:
        self._finish_pending()
        sends = source == self._rank
        for start in range(0, total or 1, self._slot_bytes):
            length = min(total - start, self._slot_bytes)
            slots = self._exchange(header, address + start, length if sends else 0)
            if not sends:
                ctypes.memmove(address + start, slots[source], length)

    def start_all_gather(self, header: bytes, tensor: Tensor, out: Tensor, counts: Sequence[int]) -> Wait:
        self._finish_pending()
        self._all_gather(header, tensor.data_ptr(), out.data_ptr(), [n * tensor.element_size() for n in counts])
        return done

    def gather_bytes(self, header: bytes, mine: bytes, counts: Sizes) -> bytes:
        """Avoids tensors, which take longer to create than the round takes. Every step has several of these gathers."""
        if counts.largest > self._slot_bytes:
            return super().gather_bytes(header, mine, counts)
        self._finish_pending()
        slots = self._exchange(header, mine, len(mine))
        return b"".join(map(ctypes.string_at, slots, counts))

    def broadcast_buffer(self, header: bytes, buffer: bytearray | memoryview, source: int) -> None:
        self._broadcast(header, ctypes.addressof(ctypes.c_char.from_buffer(buffer)), len(buffer), source)

    def all_to_all(self, header: bytes, tensor: Tensor, out: Tensor, counts: Counts) -> None:
        """Divides each slot into one lane for each receiver."""
        self._finish_pending()
        width, lane = tensor.element_size(), self._slot_bytes // self._size
        sent, received = [n * width for n in counts.sent], [n * width for n in counts.received]
        sources = list(accumulate(sent, initial=tensor.data_ptr()))
        targets = list(accumulate(received, initial=out.data_ptr()))
        for start in range(0, counts.largest * width or 1, lane):
            mine = self._addresses[~self._round & 1][self._rank]
            for r, total in enumerate(sent):
                ctypes.memmove(mine + r * lane, sources[r] + start, _in_round(total, start, lane))
            slots = self._exchange(header, 0, 0)
            for r, total in enumerate(received):
                ctypes.memmove(targets[r] + start, slots[r] + self._rank * lane, _in_round(total, start, lane))

    def start_reduce_scatter(self, header: bytes, tensor: Tensor, out: Tensor, counts: Sequence[int]) -> Wait:
        """Divides each slot into one lane for each other rank, which sums its terms directly from there."""
        self._finish_pending()
        width, address = tensor.element_size(), tensor.data_ptr()
        lane, starts = self._slot_bytes // width // len(self._peers), list(accumulate(counts, initial=0))
        terms = tensor.view(-1).narrow(0, starts[self._rank], counts[self._rank])
        chunks = zip(terms.split(lane), out.split(lane)) if counts[self._rank] > lane else iter([(terms, out)])
        for start in range(0, max(counts) or 1, lane):
            mine = self._addresses[~self._round & 1][self._rank]
            for index, r in enumerate(self._peers):
                source = address + (starts[r] + start) * width
                ctypes.memmove(mine + index * lane * width, source, _in_round(counts[r], start, lane) * width)
            self._post(header, 0, 0)
            side, count = self._wait(header), _in_round(counts[self._rank], start, lane)
            if not count:
                continue
            (own, chunk), (first, *others) = next(chunks), self._own_lanes(tensor.dtype, lane, count, side)
            is_rounded_once = bool(others) and chunk.dtype in HALVES
            total = own.float() + first if is_rounded_once else torch.add(own, first, out=chunk)
            for term in others:
                total += term
            if is_rounded_once:
                chunk.copy_(total)
        return done

    def _all_gather(self, header: bytes, source: int, target: int, totals: list[int]) -> None:
        targets, most = list(accumulate(totals, initial=target)), self._slot_bytes
        for start in range(0, max(totals) or 1, most):
            slots = self._exchange(header, source + start, _in_round(totals[self._rank], start, most))
            for r, total in enumerate(totals):
                ctypes.memmove(targets[r] + start, slots[r], _in_round(total, start, most))

    def _add(self, header: bytes, chunk: Tensor, side: int) -> None:
        """Sums the slots into `chunk`, with bitwise equal results on every rank."""
        if self._size == 2:  # a + b and b + a are the same
            chunk.add_(self._slots_like(chunk, side)[1 - self._rank])
            return
        chunk = chunk.view(-1)
        slots, count = self._slots_like(chunk, side), chunk.numel()
        # Reading all of every slot grows with the square of the ranks, so each sums one shard of a large chunk.
        is_sharded = chunk.nbytes * self._size > _SLOT_BYTES
        edges = [count * r // self._size for r in range(self._size + 1)]
        low, high = edges[self._rank : self._rank + 2] if is_sharded else (0, count)
        total = slots[0][low:high].to(torch.float32 if chunk.dtype in HALVES else chunk.dtype, copy=True)
        for slot in slots[1:]:
            total += slot[low:high]
        chunk[low:high] = total
        if is_sharded:
            width, address = chunk.element_size(), chunk.data_ptr()
            self._all_gather(
                header, address + low * width, address, [(b - a) * width for a, b in zip(edges, edges[1:])]
            )

    def _slots_like(self, chunk: Tensor, side: int) -> tuple[Tensor, ...]:
        """Returns each rank's slot with the chunk's shape and dtype. It caches the views, which are slow to make."""
        key = chunk.dtype, chunk.shape, side
        if key not in self._views:
            typed = self._typed_for_views(chunk.dtype, side)
            self._views[key] = typed[:, : chunk.numel()].view(self._size, *chunk.shape).unbind()
        return self._views[key]

    def _own_lanes(self, dtype: torch.dtype, lane: int, count: int, side: int) -> tuple[Tensor, ...]:
        """Returns the terms that the peers have posted for this rank in a reduce-scatter."""
        key = dtype, count, side
        if key not in self._views:
            typed = self._typed_for_views(dtype, side)
            self._views[key] = tuple(
                typed[r].narrow(0, (self._rank - (r < self._rank)) * lane, count) for r in self._peers
            )
        return self._views[key]

    def _typed_for_views(self, dtype: torch.dtype, side: int) -> Tensor:
        """Returns the slots as `dtype`, and makes room for one more entry in the cache of views."""
        if len(self._views) >= _MOST_VIEWS:
            self._views.clear()
        return self._slots[side].view(dtype)

    def _finish_pending(self) -> None:
        if self._pending is not None:
            finish, self._pending = self._pending, None
            finish()

    def _exchange(self, header: bytes, address: int | bytes, length: int) -> list[int]:
        """Runs one round, and returns the addresses of all ranks' slots."""
        self._post(header, address, length)
        return self._addresses[self._wait(header)]

    def _post(self, header: bytes, address: int | bytes, length: int) -> None:
        self._round += 1
        side = self._round & 1
        if length:
            ctypes.memmove(self._addresses[side][self._rank], address, length)
        self._headers[side][self._rank][:] = header
        self._posted[self._rank][0] = self._round

    def _wait(self, header: bytes) -> int:
        """Waits until all ranks have posted this round, compares their headers, and returns the round's side."""
        side = self._round & 1
        for peer in self._peers:
            if self._posted[peer][0] < self._round:
                profiling.timed("waiting", self._wait_for, peer, header)
            theirs = self._headers[side][peer].tobytes()
            if theirs != header:
                self._health.fail_on_mismatch(header, theirs)
        return side

    def _wait_for(self, peer: int, header: bytes) -> None:
        """Waits for a peer by yielding and then sleeping. It does not spin, since ranks may outnumber cores."""
        posted, start = self._posted[peer], time.monotonic()
        check = _CHECK_SECONDS
        while posted[0] < self._round:
            waited = time.monotonic() - start
            if waited < _YIELD_SECONDS:
                os.sched_yield()
            elif waited < check:
                time.sleep(max(_SLEEP_SECONDS, min(waited, 1.0) / 200))
            else:
                check += _CHECK_SECONDS
                self._check_peer(peer, waited, header)

    def _check_peer(self, peer: int, waited: float, header: bytes) -> None:
        """Raises if the peer that this rank waits for has ended or timed out, or if any rank has failed."""
        has_ended = self._has_ended(peer)
        is_aborted = not has_ended and self._health.aborted()
        if self._posted[peer][0] >= self._round:  # it may have posted just before it ended
            return
        if has_ended:
            self._health.fail_on_exit(header, f"Rank {self._members[peer]}")
        if is_aborted:
            self._health.fail_on_abort(header)
        if waited > self.timeout:
            self._health.fail_on_timeout(header, f"Rank {self._members[peer]}")

    def _has_ended(self, peer: int) -> bool:
        """Returns whether the peer's process is gone. Each rank locks one byte of the file for as long as it lives."""
        try:
            fcntl.lockf(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, peer)
        except (BlockingIOError, PermissionError):
            return False
        return True


def _in_round(total: int, start: int, most: int) -> int:
    """Returns how much of a message of length `total` falls into the round that begins at `start`."""
    return max(0, min(total - start, most))
