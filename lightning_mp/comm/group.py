"""A group of ranks and its collectives on tensors, independent of the transport that carries them."""

import itertools
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, Self

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_mp._compat.dynamo import breaks_the_graph
from lightning_mp._compat.tensors import is_zero_tensor
from lightning_mp.comm import labels, profiling
from lightning_mp.comm.headers import make_header
from lightning_mp.comm.health import Health, RankError
from lightning_mp.comm.objects import ObjectCollectives
from lightning_mp.comm.threads import SEVERAL_THREADS, Callers
from lightning_mp.comm.transports.base import Counts, Sizes, Transport, Wait, done
from lightning_mp.comm.transports.fake import FakeTransport

if TYPE_CHECKING:
    from lightning_mp.comm.mesh import Mesh

_LISTED = 8  # up to this many ranks, a header lists each rank's size
_REMEMBERED = 8192  # headers kept for the watchdog; a host cannot queue this many collectives ahead of its device
# The names under which profilers show a transport's methods. Unlisted methods start or finish an all-reduce.
_SPANS = {name: name for name in ("broadcast", "all_to_all")}
_SPANS |= dict.fromkeys(("meet", "_compare_on_host", "gather_bytes"), "comparing the ranks")
_SPANS |= {"broadcast_buffer": "broadcast", "start_all_gather": "all_gather", "start_reduce_scatter": "reduce_scatter"}


class MeshState(Protocol):
    """What a group knows of the state that its mesh's tensors share. `tensor/context.py` implements it."""

    def before_collective(self, group: "Group", tag: str) -> None:
        """Serves the requests of ranks that are elsewhere, until the group's ranks can all run the collective."""


class MeshLinks:
    """Weak references, shared by the groups of a mesh, that lead from a group to the mesh and to its state."""

    mesh: Callable[[], "Mesh"]  # a `Mesh` sets it; a group outside any mesh has none

    def __init__(self) -> None:
        self.state: Callable[[], MeshState | None] = lambda: None

    def attach(self, state: MeshState) -> None:
        self.state = weakref.ref(state)


@lru_cache(maxsize=64)
def _equal_sizes(size: int, ranks: int) -> Sizes:
    return Sizes([size] * ranks)


class Group(ObjectCollectives):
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
        self.tickets = deque[tuple[Wait, Tensor]]()  # those that a compiled graph has started, with their results
        self.of_mesh = MeshLinks()
        self._callers = Callers()
        self._is_steady = False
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
        if (state := self.of_mesh.state()) is not None:  # serving another rank may leave nothing to compare
            state.before_collective(self, tag)
        if self._history or self.health.broken:
            self.barrier(tag)

    def meet(self, tag: str) -> None:
        """Checks that all ranks are at the same point. Unlike `barrier`, it may return before the others arrive."""
        if self.size > 1:
            transport, header = self._begin(tag)
            self._guarded(transport.meet, header)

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
        transport, header = self._begin(tag, len(buffer))
        self._guarded(transport.broadcast_buffer, header, buffer, source)

    def _gather_bytes(self, mine: bytes, tag: str, counts: list[int] | None = None) -> bytes:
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
        if (state := self.of_mesh.state()) is not None:
            state.before_collective(self, tag)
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
