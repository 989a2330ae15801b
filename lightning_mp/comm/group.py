"""A group of ranks and its collectives on tensors and objects, independent of the transport that carries them."""

import itertools
import pickle
import struct
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from hashlib import sha256
from typing import TYPE_CHECKING, Any, NoReturn, Self

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_mp._compat.dynamo import breaks_the_graph
from lightning_mp._compat.tensors import is_zero_tensor
from lightning_mp.comm import labels, profiling
from lightning_mp.comm.headers import make_header
from lightning_mp.comm.health import Health, RankError
from lightning_mp.comm.threads import SEVERAL_THREADS, Callers
from lightning_mp.comm.transports.base import Counts, Sizes, Transport, Wait, done
from lightning_mp.comm.transports.fake import FakeTransport

if TYPE_CHECKING:
    from lightning_mp.comm.mesh import Mesh

_FIRST_BROADCAST, _FIRST_GATHER = 16 << 10, 256  # bytes of an object that travel with its length, in one collective
_LISTED = 8  # up to this many ranks, a header lists each rank's size
_REMEMBERED = 8192  # headers kept for the watchdog; a host cannot queue this many collectives ahead of its device
# The names under which profilers show a transport's methods. Unlisted methods start or finish an all-reduce.
_SPANS = {name: name for name in ("broadcast", "all_to_all")}
_SPANS |= dict.fromkeys(("meet", "_compare_on_host", "gather_bytes"), "comparing the ranks")
_SPANS |= {"broadcast_buffer": "broadcast", "start_all_gather": "all_gather", "start_reduce_scatter": "reduce_scatter"}


CollectiveHook = Callable[["Group", str], None]  # it is given the group, and the tag of the coming collective


class MeshLinks:
    """Weak references, shared by the groups of a mesh, that lead from a group to the mesh and to its `Context`."""

    mesh: Callable[[], "Mesh"]  # a `Mesh` sets it; a group outside any mesh has none

    def __init__(self) -> None:
        self.context: Callable[[], Any] = lambda: None  # `tensor/context.py` defines that class, and sets this


@lru_cache(maxsize=64)
def _equal_sizes(size: int, ranks: int) -> Sizes:
    return Sizes([size] * ranks)


class Group:
    """A group of ranks. All of them must call each collective, in the same order.

    Each collective takes a `tag` that says what it is for. The ranks check that their tags agree (see `headers.py`),
    and errors quote it. CPU tensors and objects travel over the transport `host`, and other tensors over a second one.
    """

    _by_handle: weakref.WeakValueDictionary[int, "Group"] = weakref.WeakValueDictionary()
    _handles = itertools.count()

    def __init__(self, rank: int, size: int, health: Health) -> None:
        self.rank, self.size = rank, size
        self.handle = next(self._handles)  # identifies the group to operators, which take only plain values
        self._by_handle[self.handle] = self
        # These count the collectives on floating-point tensors, and what this rank has contributed to them.
        self.collectives = self.elements = self.bytes = 0
        self.in_flight: dict[int, Wait] = {}  # the all-reduces that operators have started, by storage id
        self.tickets: deque[tuple[Wait, Tensor]] = (
            deque()
        )  # those that a compiled graph has started, with their results
        self.of_mesh = MeshLinks()
        self._callers = Callers()
        self._is_steady = False
        # These run before each collective, so that this rank first serves the requests of ranks that are elsewhere.
        self.before_collective: CollectiveHook | None = None  # for requests from code that only some ranks run
        self.serve_others: CollectiveHook | None = None  # for other replicas' requests for weights, during a step
        self.connect(health)

    @classmethod
    def with_handle(cls, handle: int) -> "Group":
        return cls._by_handle[handle]

    @classmethod
    def fake(cls, size: int, shared_memory: bool = False) -> "Group":
        """Returns the first rank of a group whose other ranks are imagined to do what it does."""
        group = cls(0, size, Health(dist.HashStore(), 0, size))
        group.become_fake(shared_memory)
        return group

    def become_fake(self, shared_memory: bool = False) -> None:
        """Cuts this rank off from the others, as a dry run needs, and resets the traffic counters."""
        self.collectives = self.elements = self.bytes = 0
        # The real connections stay alive, since in a fork destroying one might wait for threads that it lacks.
        self._real = self.health, self.process_group, self.host, self._devices, self.in_flight.copy()
        transport, self._callers = FakeTransport(self.size, shared_memory), Callers()
        self.connect(Health(dist.HashStore(), 0, self.size), None, transport, transport)

    def connect(
        self,
        health: Health,
        process_group: dist.ProcessGroup | None = None,
        host: Transport | None = None,
        devices: Transport | None = None,
        device: torch.device | None = None,
        within: Sequence["Group"] = (),
    ) -> None:
        """Gives the group its transports. It gets new ones after a failure.

        `device` is given if the transport `devices` works like NCCL: it serves only that device, and compares no
        headers. `within` lists the smaller groups of this rank that this group contains.
        """
        self.health, self.process_group, self.host, self._devices = health, process_group, host, devices
        self.device, self._cpu_is_device = device, device is not None and device.type == "cpu"
        # For the watchdog, if there is a `device`: the number of collectives so far, and their latest headers.
        self.position = 0
        self.recent: deque[tuple[int, bytes]] = deque(maxlen=_REMEMBERED)
        # A collective checks its tag in these subgroups first, so that a rank which is waiting in one of them gets an
        # error rather than a deadlock.
        self._within = within
        self.in_flight.clear()
        self.tickets.clear()
        self._history = 0  # a checksum of the device collectives, which the next host collective compares

    def disconnect(self) -> None:
        for transport in (self.host, self._devices):
            if transport is not None:
                transport.close()
        self.health.broken = True
        self.connect(self.health)

    def __deepcopy__(self, memo: dict) -> Self:
        return self

    def shares_memory(self, tensor: Tensor) -> bool:
        """Returns whether this tensor would travel through shared memory."""
        transport = self.host if self._is_on_host(tensor) else self._devices
        return transport is not None and transport.is_shared_memory

    @contextmanager
    def steady(self) -> Iterator[None]:
        """Queues device collectives without waiting for the other hosts, which compare them later by a checksum."""
        before, self._is_steady = self._is_steady, True
        try:
            yield
        finally:
            self._is_steady = before

    def compare_queued(self, tag: str) -> None:
        """Raises unless all ranks have queued the same collectives. It waits for the hosts, but not for the device."""
        if self.device is None:
            return
        if self.before_collective is not None:  # serving another rank changes whether anything is left to compare
            self.before_collective(self, tag)
        if self.serve_others is not None:
            self.serve_others(self, tag)
        if self._history or self.health.broken:
            self.barrier(tag)

    def meet(self, tag: str) -> None:
        """Checks that all ranks are at the same point. Unlike `barrier`, it may return before the others arrive."""
        if self.size > 1:
            transport, header = self._begin(tag)
            self._guarded(transport.meet, header)

    def barrier(self, tag: str) -> None:
        self.any([False], tag)

    def any(self, flags: Sequence[bool], tag: str) -> list[bool]:
        """Returns for each flag whether any rank has set it."""
        if self.size == 1:
            return list(flags)
        gathered = self._gather_bytes(bytes(map(bool, flags)), tag)
        return [1 in gathered[column :: len(flags)] for column in range(len(flags))]

    def start_all_reduce(self, tensor: Tensor, tag: str) -> Wait:
        """Starts to sum a contiguous tensor in place. Call the returned function before using the tensor."""
        if self.size == 1:
            return done
        self._count(tensor)
        staged = self._staged(tensor)
        transport, header = self._begin(tag, tuple(tensor.shape), staged)
        wait = self._guarded(transport.start_all_reduce, header, staged)

        def finish() -> None:
            self._guarded(wait)
            if staged is not tensor:
                tensor.copy_(staged)

        return finish

    def all_reduce(self, tensor: Tensor, tag: str) -> Tensor:
        self.start_all_reduce(tensor, tag)()
        return tensor

    def broadcast(self, tensor: Tensor, source: int, tag: str, via_device: bool = False) -> None:
        """Broadcasts in place. With `via_device`, a CPU tensor takes the devices' faster link."""
        if self.size > 1:
            target = tensor.detach()
            dense = self._staged(_dense(target), via_device)
            transport, header = self._begin(tag, tuple(tensor.shape), dense)
            self._guarded(transport.broadcast, header, dense, source)
            if dense is not target and self.rank != source:
                target.copy_(dense)

    def start_all_gather(self, tensor: Tensor, counts: Sequence[int], tag: str) -> Callable[[], Tensor]:
        """Starts an all-gather of `counts` elements from each rank. The returned function gives them concatenated."""
        assert tensor.numel() == counts[self.rank]
        sizes = Sizes.of(counts)
        return self._start("all_gather", tensor, sizes, sizes.total, tag)

    def all_gather(self, tensor: Tensor, counts: Sequence[int], tag: str) -> Tensor:
        return self.start_all_gather(tensor, counts, tag)()

    def start_reduce_scatter(self, tensor: Tensor, counts: Sequence[int], tag: str) -> Callable[[], Tensor]:
        """Starts a reduce-scatter into shards of `counts` elements. The returned function gives this rank's shard."""
        sizes = Sizes.of(counts)
        assert tensor.numel() == sizes.total
        return self._start("reduce_scatter", tensor, sizes, sizes[self.rank], tag)

    def reduce_scatter(self, tensor: Tensor, counts: Sequence[int], tag: str) -> Tensor:
        return self.start_reduce_scatter(tensor, counts, tag)()

    def _start(self, name: str, tensor: Tensor, counts: Sizes, length: int, tag: str) -> Callable[[], Tensor]:
        self._count(tensor)
        staged, device = self._staged(_dense(tensor)), tensor.device
        out = staged.new_empty(length)
        transport, header = self._begin(tag, counts if self.size <= _LISTED else counts.runs, staged)
        wait = self._guarded(getattr(transport, f"start_{name}"), header, staged, out, counts)

        def finish() -> Tensor:
            if wait is not done:
                self._guarded(wait, span=name)
            return out if self.device is None else out.to(device)

        return finish

    def all_to_all(self, tensor: Tensor, counts: Counts, tag: str) -> Tensor:
        """Sends each rank its consecutive section of `tensor`, and returns the sections received from each rank."""
        self._count(tensor)
        staged = self._staged(_dense(tensor))
        out = staged.new_empty(sum(counts.received))
        transport, header = self._begin(tag, (counts.total, counts.largest), staged)
        self._guarded(transport.all_to_all, header, staged, out, counts)
        return out if self.device is None else out.to(tensor.device)

    def gather(self, tensor: Tensor, counts: Sequence[int], receiver: int, tag: str) -> Tensor | None:
        """Works like `all_gather`, but only `receiver` gets the result."""
        sizes, sent, nothing = Sizes.of(counts), [0] * self.size, _equal_sizes(0, self.size)
        sent[receiver] = tensor.numel()
        received = sizes if self.rank == receiver else nothing
        out = self.all_to_all(tensor, Counts(sent, received, sizes.largest, sizes.total), tag)
        return out if self.rank == receiver else None

    def broadcast_buffer(self, buffer: bytearray | memoryview, source: int, tag: str) -> None:
        """Broadcasts in place. All ranks must give buffers of the same length."""
        transport, header = self._begin(tag, len(buffer))
        self._guarded(transport.broadcast_buffer, header, buffer, source)

    def broadcast_bytes(self, payload: bytes, source: int, tag: str) -> bytes:
        """Returns the payload of rank `source`, whose length the other ranks need not know."""
        if self.size == 1:
            return payload
        first = _with_length(payload if self.rank == source else b"", _FIRST_BROADCAST)
        self.broadcast_buffer(first, source, tag)
        length = int.from_bytes(first[:8], "little")
        rest = bytearray(payload[_FIRST_BROADCAST:] if self.rank == source else max(length - _FIRST_BROADCAST, 0))
        if rest:
            self.broadcast_buffer(rest, source, tag)
        return bytes(first[8 : 8 + length] + rest)

    def broadcast_object(self, value: Any, source: int, tag: str) -> Any:
        if self.rank != source:
            return pickle.loads(self.broadcast_bytes(b"", source, tag))
        if self.size > 1:
            self.broadcast_bytes(pickle.dumps(value), source, tag)
        return value

    def gather_objects(self, value: Any, tag: str) -> list[Any]:
        """Returns each rank's value. The entries of ranks with equal values are the same object."""
        values, firsts = self._gather_distinct(value, tag)
        return [values[0]] * self.size if len(values) == 1 else [values[first] for first in firsts]

    def distinct(self, value: Any, tag: str) -> dict[int, Any]:
        """Returns the different values that the ranks have, each keyed by the first rank that has it.

        The cost grows with the number of different values, not of ranks. Values are compared by their pickles, so equal
        ones may appear twice. Sort a set first, since its order differs between processes.
        """
        return self._gather_distinct(value, tag)[0]

    def all_equal(self, value: Any, tag: str) -> bool:
        """Returns whether all ranks' values have the same pickle, as equal numbers and strings do."""
        mine = sha256(pickle.dumps(value)).digest()
        return self.size == 1 or self._gather_bytes(mine, tag) == mine * self.size

    def _gather_distinct(self, value: Any, tag: str) -> tuple[dict[int, Any], Sequence[int]]:
        """Returns what `distinct` does and, if the values differ, for each rank the first rank with its value."""
        if self.size == 1:
            return {0: value}, ()
        payload = pickle.dumps(value)
        is_long = len(payload) > _FIRST_GATHER  # then its hash travels first, and only one rank sends the value
        mine = len(payload).to_bytes(8, "little") + (sha256(payload).digest() if is_long else payload)
        mine = mine.ljust(8 + _FIRST_GATHER)
        gathered = self._gather_bytes(mine, tag)
        if gathered == mine * self.size:
            return {0: pickle.loads(payload)}, ()
        first_with: dict[bytes, int] = {}
        records = struct.unpack(f"{len(mine)}s" * self.size, gathered)
        firsts = list(map(first_with.setdefault, records, range(self.size)))
        payloads, counts = {}, [1] * self.size  # a byte more, since a buffer cannot be empty
        for record, rank in first_with.items():
            payloads[rank], length = record[8:], int.from_bytes(record[:8], "little")
            counts[rank] += length if length > _FIRST_GATHER else 0
        if max(counts) > 1:
            long = self._gather_bytes(payload[: counts[self.rank] - 1] + b".", tag, counts)
            starts = list(itertools.accumulate(counts, initial=0))
            payloads |= {rank: long[starts[rank] : starts[rank + 1]] for rank in payloads if counts[rank] > 1}
        return {rank: pickle.loads(each) for rank, each in payloads.items()}, firsts

    def _gather_bytes(self, mine: bytes, tag: str, counts: list[int] | None = None) -> bytes:
        """Returns all ranks' bytes, concatenated. Without `counts`, all ranks must have equally many."""
        transport, header = self._begin(tag, len(mine) if counts is None else sum(counts))
        sizes = _equal_sizes(len(mine), self.size) if counts is None else Sizes(counts)
        return self._guarded(transport.gather_bytes, header, mine, sizes)

    def _staged(self, tensor: Tensor, via_device: bool = False) -> Tensor:
        """Moves a tensor to this rank's device. NCCL rejects one on another, such as a checkpoint's `map_location`."""
        if self.device is not None and (via_device or tensor.device.type == self.device.type):
            return tensor.to(self.device)
        return tensor

    def _count(self, tensor: Tensor) -> None:
        if tensor.is_floating_point() or tensor.is_complex():
            self.collectives += 1
            self.elements += tensor.numel()
            self.bytes += tensor.nbytes

    def _is_on_host(self, tensor: Tensor) -> bool:
        return tensor.is_cpu and not self._cpu_is_device

    @breaks_the_graph
    def _begin(self, tag: str, shape: object = None, tensor: Tensor | None = None) -> tuple[Transport, bytes]:
        """Runs the checks that precede every collective. Returns the transport to use, and the collective's header."""
        if self.health.broken:
            raise RankError(f"Cannot run '{tag}': the ranks are out of step since a failure ({self.health.cause}).")
        if self.before_collective is not None:
            self.before_collective(self, tag)
        if self.serve_others is not None:
            self.serve_others(self, tag)
        thread = self._callers.tag()
        if thread is None:
            self.health.fail(SEVERAL_THREADS)
        tag = labels.filled_in(tag) + thread
        for group in self._within:
            group.meet(tag)
        self.health.world_collectives += self.size == self.health.size
        header = make_header(tag, shape, torch.uint8 if tensor is None else tensor.dtype, self._history)
        if self.device is not None:
            self.position += 1
            self.recent.append((self.position, header))
        if tensor is None or self._is_on_host(tensor):
            transport, self._history = self.host, 0
        else:
            if self.device is not None and not self._is_steady:
                self._guarded(self._compare_on_host, header)
            transport, self._history = self._devices, zlib.crc32(header)
        assert transport is not None
        return transport, header

    def _compare_on_host(self, header: bytes) -> None:
        assert self.host is not None
        self.host.gather_bytes(header, b".", _equal_sizes(1, self.size))

    def _guarded(self, function: Callable, *args: object, span: str | None = None) -> Any:
        """Calls the transport. A failure marks the job as broken, since the ranks may be amid a collective."""
        if not self._callers.busy.acquire(blocking=False):
            self.health.fail(SEVERAL_THREADS)
        try:
            return profiling.timed(span or _SPANS.get(function.__name__, "all_reduce"), function, *args)
        except BaseException:
            self.health.broken = True
            raise
        finally:
            self._callers.busy.release()


class TracedGroup(Group):
    """A placeholder for a group while a compiler traces. Operators record its handle, and it never communicates."""

    def __init__(self, real: Group, of_mesh: MeshLinks) -> None:
        self.real, self.rank, self.size, self.handle, self.of_mesh = real, real.rank, real.size, real.handle, of_mesh

    @classmethod
    def for_all(cls, groups: Iterable[Group]) -> dict[Group, "TracedGroup"]:
        of_mesh = MeshLinks()
        return {group: cls(group, of_mesh) for group in groups}

    def _begin(self, tag: str, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        raise RuntimeError(f"'{tag}' needs an answer from the other ranks")


def _dense(tensor: Tensor) -> Tensor:
    """Returns a contiguous tensor whose memory holds its values, which lazy conjugates, negatives and zeros lack."""
    if is_zero_tensor(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.resolve_conj().resolve_neg().contiguous()


def _with_length(payload: bytes, room: int) -> bytearray:
    return bytearray(len(payload).to_bytes(8, "little") + payload[:room].ljust(room))
