"""CPU time that one rank spends on saving and resuming, among 8, 64 and 1,024 ranks.

The number of tensors and the size of a rank's shard are fixed. Every rank of a save really runs, as a thread, and
writes its own file. Only one thread runs at a time, and a rank's clock stops inside the collectives.
"""

import gc
import itertools
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_mp.checkpoint import folder, single
from lightning_mp.comm.group import Group
from lightning_mp.comm.mesh import Mesh
from lightning_mp.comm.transports.base import Counts, Wait, done
from lightning_mp.comm.transports.fake import FakeTransport
from lightning_mp.params.fsdp.state import FSDPState
from lightning_mp.params.optimizer.zero1 import Zero1State
from lightning_mp.params.placement import fsdp_placement
from lightning_mp.tensor import cut as cuts
from lightning_mp.tensor.context import context_of
from lightning_mp.tensor.mode import Level
from lightning_mp.tensor.placement import Shard
from lightning_mp.tensor.sharded import own_part, wrap

RANKS = (8, 64, 1024)
WEIGHTS = 8  # each with one tensor of optimizer state
SHARD = (8, 256)  # the rows or columns that a rank has of a weight, and their length
MODES = {"tensor parallel": None, "shard_weights": 1, "hybrid": 2, "shard_optimizer": 2}  # the size of a replica

Clock = Callable[[], float]


class Turns:
    """Runs each rank in a thread, one at a time. A rank that waits for a collective lets the next one run."""

    def __init__(self, ranks: int) -> None:
        self._locks = [threading.Semaphore(0) for _ in range(ranks)]
        self._running = set(range(ranks))
        self.posted: dict[tuple, dict[Any, Any]] = defaultdict(dict)  # by group and collective, what each rank gave
        self.errors: list[BaseException] = []

    def wait(self, rank: int) -> None:
        self._wake_after(rank)
        self._locks[rank].acquire()
        if self.errors:
            raise SystemExit

    def _wake_after(self, rank: int) -> None:
        later = (each % len(self._locks) for each in range(rank + 1, rank + 1 + len(self._locks)))
        self._locks[next((each for each in later if each in self._running), rank)].release()

    def run(self, work: Callable[[int], None]) -> None:
        def in_turn(rank: int) -> None:
            self._locks[rank].acquire()
            try:
                work(rank)
            except BaseException as error:
                self.errors.append(error)
            self._running.remove(rank)
            self._wake_after(rank)

        threads = [threading.Thread(target=in_turn, args=(rank,)) for rank in range(len(self._locks))]
        for thread in threads:
            thread.start()
        self._locks[0].release()
        for thread in threads:
            thread.join()
        if self.errors:
            raise self.errors[0]


class BetweenThreads(FakeTransport):
    """The collectives of a save, with the other ranks' real answers."""

    def __init__(self, rank: "Rank", turns: Turns, name: tuple, group: Group) -> None:
        super().__init__(group.size)
        self._owner, self._turns, self._name, self._rank, self._size = rank, turns, name, group.rank, group.size

    def _exchange(self, given: Any, take: Callable[[dict[Any, Any]], Any]) -> None:
        start, self.calls = self._owner.clock(), self.calls + 1
        posted = self._turns.posted[self._name, self.calls]
        posted[self._rank] = given
        while len(posted) < self._size:
            self._turns.wait(self._owner.number)
        take(posted)
        self._owner.in_collectives += self._owner.clock() - start

    def broadcast(self, header: bytes, tensor: Tensor, source: int) -> None:
        self._exchange(tensor.clone() if self._rank == source else None, lambda posted: tensor.copy_(posted[source]))

    def start_all_gather(self, header: bytes, tensor: Tensor, out: Tensor, counts: Sequence[int]) -> Wait:
        def take(posted: dict[Any, Any]) -> None:
            if "joined" not in posted:
                posted["joined"] = torch.cat([posted[rank] for rank in range(self._size)])
            out.copy_(posted["joined"])

        self._exchange(tensor.view(-1), take)
        return done

    def all_to_all(self, header: bytes, tensor: Tensor, out: Tensor, counts: Counts) -> None:
        """In a save, each is a gather."""
        self._exchange(
            tensor.view(-1), lambda posted: len(out) and torch.cat([posted[r] for r in range(self._size)], out=out)
        )


class AllAgree(FakeTransport):
    """The one collective of a resume, in which every rank reports that it has found no damage."""

    def gather_bytes(self, header: bytes, mine: bytes | bytearray, counts: Sequence[int]) -> bytes:
        return bytes(mine) * len(counts)


class Rank:
    """One rank's mesh and tensors. It needs `turns` to save."""

    def __init__(self, mode: str, ranks: int, number: int, length: int, turns: Turns | None = None) -> None:
        self.mode, self.number = mode, number
        self.clock: Clock = float
        self.in_collectives = 0.0
        size = MODES[mode] or ranks
        replica, place = divmod(number, size)
        groups = {("model", replica): (place, size), ("data", place): (replica, ranks // size), (): (number, ranks)}
        model, data, world = (self._group(name, *each, turns) for name, each in groups.items())
        self.mesh = Mesh(model, data, world=world)
        self._context = context_of(model)
        if mode in ("shard_weights", "hybrid"):
            self._context.set_mode(Level.WEIGHTS, FSDPState(self.mesh))
        self.length = SHARD[0] * 8 if mode == "shard_optimizer" else length  # of a weight's sharded axis
        self.shards = [self._shard(weight % 2 if size > 1 else 0) for weight in range(WEIGHTS)]

    def _group(self, name: tuple, rank: int, size: int, turns: Turns | None) -> Group:
        group = Group.fake(size)
        group.rank = rank
        group.connect(group.health, host=AllAgree(size) if turns is None else BetweenThreads(self, turns, name, group))
        return group

    def _shard(self, axis: int) -> Shard:
        model = self.mesh.model
        in_replica = Shard(model, axis, cuts.even(self.length, model.size)) if model.size > 1 else None
        shard = fsdp_placement(in_replica, [self.length], self.mesh) if self._context.modes else in_replica
        assert shard is not None
        return shard

    def owns(self, weight: int) -> bool:
        return self.mode != "shard_optimizer" or weight % self.mesh.data.size == self.mesh.data.rank

    def values(self, shard: Shard) -> Tensor:
        """This rank's part of a weight in which each element is its index along the sharded axis."""
        indices = torch.from_numpy((shard.cut.owners == shard.group.rank).nonzero()[0]).float()
        return indices[:, None].expand(-1, SHARD[1]).movedim(0, shard.axis).contiguous()

    def saver(self, save: Callable[[dict, str, Mesh], None], path: str) -> Callable[[], None]:
        weights = [wrap(self.values(shard), shard, label=f"weight {n}") for n, shard in enumerate(self.shards)]
        state: Any = {n: {"momentum_buffer": weight} for n, weight in enumerate(weights) if self.owns(n)}
        if self.mode == "shard_optimizer":
            optimizer = torch.optim.SGD(parameters := [nn.Parameter(torch.empty(0)) for _ in weights])
            optimizer.state.update({parameters[n]: each for n, each in state.items()})
            optimizer.state = state = Zero1State(optimizer, self.mesh, lambda _: True)  # type: ignore[assignment]

        def run() -> None:
            listed = dict(enumerate(state.full_state().values())) if self.mode == "shard_optimizer" else state
            named = {f"layers.{n}.weight": weight for n, weight in enumerate(weights)}
            save({"state_dict": named, "optimizer_states": [{"state": listed}]}, path, self.mesh)

        return run

    def resume(self, path: str) -> list[tuple[Shard, Tensor]]:
        """As the strategy does for a module that is on the meta device."""
        is_folder = folder.is_folder(path)
        saved = folder.load(path, True, True, self.mesh.world) if is_folder else single.load_lazily(path, True)
        found = []
        for n, shard in enumerate(self.shards):
            state = saved["optimizer_states"][0]["state"][n]["momentum_buffer"]
            tensors = [saved["state_dict"][f"layers.{n}.weight"], *[state] * self.owns(n)]
            found += [(shard, own_part(tensor, shard)) for tensor in tensors]
        return found

    def measure(self, work: Callable[[], Any], start_clock: Callable[[], Clock]) -> tuple[float, Any]:
        self.clock = start_clock()
        start, result = self.clock(), work()
        return self.clock() - start - self.in_collectives, result


def costs(mode: str, kind: str, ranks: int, start_clock: Callable[[], Clock]) -> Iterator[tuple[str, int, float]]:
    """The action, the rank and its cost. A measured rank calls `start_clock` in its own thread."""
    length, turns, saving = SHARD[0] * ranks, Turns(ranks), {}
    save = folder.save if kind == "folder" else single.save

    def work(number: int) -> None:
        rank = Rank(mode, ranks, number, length, turns)
        saving[number], _ = rank.measure(rank.saver(save, path), start_clock if number < 2 else lambda: float)

    with tempfile.TemporaryDirectory() as root:
        path = f"{root}/saved.ckpt"
        turns.run(work)
        yield from (("save", number, saving[number]) for number in (0, 1))
        for action, resuming in (("resume", ranks), ("resume on half", ranks // 2)):
            for number in (0, 1):
                rank = Rank(mode, resuming, number, length)
                cost, found = rank.measure(partial(rank.resume, path), start_clock)
                assert all(torch.equal(value, rank.values(shard)) for shard, value in found)
                yield action, number, cost


class Row(NamedTuple):
    name: str
    first: list[float]  # the CPU seconds of rank 0, for each number of ranks
    other: list[float]  # and those of rank 1


def rows(sizes: Sequence[int] = RANKS) -> list[Row]:
    cases, found = list(itertools.product(MODES, ("folder", "file"))), {}
    for mode, kind in cases:
        list(costs(mode, kind, 4, lambda: float))  # the first calls import things
    for ranks, (mode, kind) in itertools.product(sizes, cases):
        gc.collect()
        gc.disable()  # a rank would pay for collecting all the threads' objects
        try:
            for action, rank, seconds in costs(mode, kind, ranks, lambda: time.thread_time):
                row = found.setdefault(name := f"{mode}, {kind}: {action}", Row(name, [], []))
                (row.other if rank else row.first).append(seconds)
        finally:
            gc.enable()
    return list(found.values())


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(f"{f'CPU ms for {2 * WEIGHTS} tensors':40} {'rank 0 among':>26} {'rank 1 among':>26}")
    print(" " * 40, *(f"{ranks:8}" for ranks in RANKS * 2))
    for row in rows():
        print(f"{row.name:40}", *(f"{seconds * 1000:8.1f}" for seconds in row.first + row.other))
