"""Gathers weights and averages gradients during a step, in which each replica may take a branch of its own.

A replica that needs a transfer asks for it at a roll call. The others come to that when they need something
themselves, or before they join any other collective, and all then make all transfers that were asked for.

A stretch between two such other collectives usually repeats itself. It then has a schedule, which every replica works
through without asking, and so ahead of need. One that skips a part catches up. One that needs something else finishes
the schedule first, with zeros for the gradients that it has not got, and then asks.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_mp._compat.dispatch import without_torch_function
from lightning_mp._compat.recomputation import unrecorded
from lightning_mp.comm.group import Group
from lightning_mp.comm.mesh import Mesh
from lightning_mp.params.fsdp.schedule import Kind, Schedule, ScheduleCache, Transfer
from lightning_mp.params.fsdp.transfers import Route
from lightning_mp.tensor import edits, mirrors
from lightning_mp.tensor.fingerprints import Fingerprint, are_alike
from lightning_mp.tensor.sharded import ShardedTensor, local_tensor

# This share of the weights may be on its way to a replica. As much may be kept after use, and be on its way back.
_WINDOW = 1 / 32
_NO_VALUES: Fingerprint = (0, [])
_OUT_OF_STEP = (
    "With shard_weights=True replicas may use the weights as they like. But all must make the same collective calls, "
    "backward passes, updates and edits of weights, and read an optimizer's state or a copy of a weight together."
)


class _Waiting(NamedTuple):
    """What a replica that needs no transfer says at a roll call."""

    tag: str
    values: Fingerprint
    may_go_on: bool  # without the others
    has_followed: bool  # the schedule, with nothing left out
    reduced: int  # a bit for each weight that it has had a gradient of
    edits: int


class Scheduler:
    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self._group = mesh, mesh.data
        self.is_serving = False  # in a step
        self.is_busy = False  # with collectives of its own
        self.edits = Counter[str]()  # by the tensor's label, since the replicas last waited for each other
        self.accumulating: set[int] = set()  # the weights whose `.grad` would under DDP still be this replica's own
        self._weights: Sequence[ShardedTensor] = ()
        self._routes: list[Route] = []
        self._sizes: list[int] = []  # the bytes of each one's slice
        self._window = self.total_bytes = 0
        self._forecasts = ScheduleCache(self._schedule_of)
        self._stretch = ("", 0)
        self._kept: dict[Transfer, Tensor] = {}  # the most recently used comes last
        self._kept_bytes = 0
        self._start_stretch()

    def set_weights(self, weights: Sequence[ShardedTensor]) -> None:
        """All replicas must give the same, in one order. A transfer names a weight by its place."""
        self._weights, self._forecasts = weights, ScheduleCache(self._schedule_of)
        self.accumulating.clear()
        self._routes = [Route(weight.local.shape, weight.sharding, weight.label) for weight in weights]
        self._sizes = [weight.nbytes * self._group.size // weight.sharding.group.size for weight in weights]
        self._window = int(_WINDOW * sum(self._sizes))
        self.total_bytes = sum(weight.nbytes for weight in weights)

    def _is_in_background(self) -> bool:
        return not self._group.shares_memory(self._weights[0].local)

    def _schedule_of(self, transfers: Sequence[Transfer]) -> Schedule:
        return Schedule(transfers, self._sizes.__getitem__, self._window if self._is_in_background() else 0)

    # Stretches

    @contextmanager
    def serving(self, part: str) -> Iterator[None]:
        """Collective. Around a part of a step, at whose end the replicas wait for each other."""
        stretch = self._stretch
        self.begin(part)
        self.switch(True)
        try:
            yield
            self.wait(f"the end of {part}")
        except BaseException:
            self.forget()
            raise
        finally:
            self.switch(False)
            self._stretch = stretch
            self._start_stretch()

    def begin(self, part: str) -> None:
        """Expect the transfers that followed the last `begin(part)`. The replicas must have just waited."""
        self._stretch = (part, 0)
        self._start_stretch()

    def switch(self, is_serving: bool) -> None:
        """The replicas must have just waited for each other."""
        self.is_serving = is_serving
        self._group.serve_others = self._mesh.world.serve_others = self._before_collective if is_serving else None

    def _start_stretch(self) -> None:
        self._schedule = self._forecasts.get(self._stretch)
        self._turn, self._has_followed = 0, True
        self._asked_for: list[Transfer] = []
        self._arriving: dict[int, Callable[[], Tensor]] = {}  # by their places in the schedule
        self._reductions: deque[tuple[int, Callable[[], Tensor]]] = deque()
        self._reduced = 0
        self._new_gradients: list[int] = []  # they are zeros, and go again, if no replica has had one

    def _end_stretch(self, everyones: Sequence[_Waiting]) -> None:
        self.finish_reductions()
        for number in self._new_gradients:
            if not any(each.reduced >> number & 1 for each in everyones):
                self._weights[number].local.grad = None
        self._forecasts.learn(self._stretch, self._asked_for, any(each.has_followed for each in everyones))
        self._stretch = (self._stretch[0], self._stretch[1] + 1)
        self._start_stretch()

    # What a replica needs

    def gathered(self, transfer: Transfer, keep: bool) -> Tensor:
        """The replica's slice, to be read only. Without `keep` the next use gathers it anew."""
        value = self._kept.pop(transfer, None)
        if value is None:
            value = self._need(transfer, None)
        else:
            self._kept_bytes -= value.nbytes
        if keep and transfer.kind == Kind.WEIGHT and not self._has_mirror(transfer):
            room = self._window if self._is_in_background() else 3 * self._window  # then nothing else is on its way
            while self._kept and self._kept_bytes + value.nbytes > room:
                self._kept_bytes -= self._kept.pop(next(iter(self._kept))).nbytes
            self._kept[transfer] = value
            self._kept_bytes += value.nbytes
        return value

    def forget(self) -> None:
        """The slices that it has kept, since the weights may change."""
        self._kept, self._kept_bytes = {}, 0

    def reduce(self, number: int, gradient: Tensor) -> None:
        """The mean over the replicas is added to the weight's `.grad`, by the next `wait` at the latest."""
        self._reduced |= 1 << number
        self.accumulating.add(number)
        self._need(Transfer(Kind.REDUCTION, number), gradient)

    def finish_reductions(self, but_for: int = -1) -> None:
        """`but_for` the latest, of up to that many bytes and at least one."""
        left = sum(self._sizes[number] for number, _ in self._reductions)
        while len(self._reductions) > (but_for >= 0) and left > but_for:
            number, wait = self._reductions.popleft()
            local, left = self._weights[number].local, left - self._sizes[number]
            with self._working():
                if local.grad is None:
                    local.grad = wait()
                    self._new_gradients.append(number)
                else:
                    local.grad.add_(wait())

    def wait(self, tag: str, values: Fingerprint = _NO_VALUES, may_go_on: bool = False) -> bool:
        """Serve the others until all wait for `tag`. Returns whether their `values` are alike.

        With `may_go_on` it also returns, with False, if the others wait for something else.
        """
        with self._working():
            self._finish_schedule()
            while True:
                mine = _Waiting(tag, values, may_go_on, self._has_followed, self._reduced, edits.checksum(self.edits))
                if (by_replica := self._roll_call(tuple(mine), None, None)[0]) is None:
                    continue
                everyones = list(by_replica.values())
                if all(each.tag == tag for each in everyones):
                    if any(each.edits != mine.edits for each in everyones):
                        self._refuse_edits()
                    self.edits.clear()
                    self._end_stretch(everyones)
                    return all(are_alike(everyones[0].values, each.values) for each in everyones)
                if may_go_on:
                    return False
                if not any(each.may_go_on for each in everyones):
                    self._refuse(by_replica)

    def _before_collective(self, _: Group, tag: str) -> None:
        if not self.is_busy:
            self.wait(tag)

    def _refuse(self, by_replica: dict[int, _Waiting]) -> None:
        firsts: dict[str, int] = {}
        for replica, each in by_replica.items():
            firsts.setdefault(each.tag, replica)
        listed = ", ".join(f"replica {replica} is at '{tag}'" for tag, replica in firsts.items())
        self._mesh.health.fail(f"The replicas are out of step: {listed}. {_OUT_OF_STEP}")

    def _refuse_edits(self) -> None:
        everyones = self._group.gather_objects(self.edits, "comparing the edits of divided tensors")
        label, counts = edits.first_difference(everyones)
        self._mesh.health.fail(
            f"The replicas edited {label} {counts} times. Each has only a share of it, so "
            "all must make every edit. An optimizer need not divide its work among them: shard_weights=True does "
            "that, as shard_optimizer=True would."
        )

    # Making the transfers

    def _working(self) -> AbstractContextManager:
        return nullcontext() if self.is_busy else self._busy()

    @contextmanager
    def _busy(self) -> Iterator[None]:
        self.is_busy = True
        try:
            inferring = torch.is_inference_mode_enabled()
            with (
                torch.inference_mode(False) if inferring else nullcontext(),
                torch.set_grad_enabled(False),
                without_torch_function(),
                unrecorded(),
            ):
                yield
        finally:
            self.is_busy = False

    def _need(self, transfer: Transfer, gradient: Tensor | None) -> Any:
        with self._working():
            listed = () if self._schedule is None else self._schedule.transfers
            place = next((place for place in range(self._turn, len(listed)) if listed[place] == transfer), None)
            if place is None:
                self._finish_schedule()
                return self._roll_call(tuple(transfer), transfer, gradient)[1]
            self._skip_to(place)
            return self._take_turn(gradient)

    def _finish_schedule(self) -> None:
        if self._schedule is not None:
            self._skip_to(len(self._schedule.transfers))

    def _skip_to(self, place: int) -> None:
        while self._turn < place:
            self._has_followed = False
            self._take_turn(None)

    def _take_turn(self, gradient: Tensor | None) -> Tensor | None:
        assert self._schedule is not None
        turn, transfers, self._turn = self._turn, self._schedule.transfers, self._turn + 1
        for place in self._schedule.starts[turn]:
            if not self._has_mirror(transfers[place]):
                self._arriving[place] = self._start_gathering(transfers[place])
        if transfers[turn].kind != Kind.REDUCTION:
            return (self._arriving.pop(turn, None) or self._start_gathering(transfers[turn]))()
        self._start_reducing(transfers[turn].number, gradient)
        return None

    def _roll_call(
        self, told: tuple, needed: Transfer | None, gradient: Tensor | None
    ) -> tuple[dict[int, _Waiting] | None, Tensor | None]:
        """The different answers, if no replica needs a transfer. And the result of the one that this has `needed`."""
        answers, result = self._group.distinct(told, "asking the replicas for weights"), None
        transfers = dict.fromkeys(Transfer(*each) for each in answers.values() if len(each) == len(Transfer._fields))
        for transfer in transfers:
            self._asked_for.append(transfer)
            if transfer.kind == Kind.REDUCTION:
                self._start_reducing(transfer.number, gradient if transfer == needed else None)
            else:
                value = self._start_gathering(transfer)()
                result = value if transfer == needed else result
        return None if transfers else {replica: _Waiting(*each) for replica, each in answers.items()}, result

    def _has_mirror(self, transfer: Transfer) -> bool:
        """Such a weight can be written to unseen until it is used, so it is neither prefetched nor cached."""
        weight = self._weights[transfer.number]
        return bool(weight.context.mirrors and mirrors.of(weight.local))

    def _start_gathering(self, transfer: Transfer) -> Callable[[], Tensor]:
        weight = self._weights[transfer.number]
        local, route = local_tensor(weight), self._routes[transfer.number]
        if transfer.kind == Kind.GRADIENT:
            self.finish_reductions()
            local = torch.zeros_like(local) if local.grad is None else local.grad
            route = Route(local.shape, weight.sharding, f"the gradient of {weight.label}")
        return route.start_gathering(local, transfer.dtype)

    def _start_reducing(self, number: int, gradient: Tensor | None) -> None:
        weight = self._weights[number]
        self._reductions.append((number, self._routes[number].start_averaging(gradient, weight.local)))
        self.finish_reductions(but_for=self._window if self._is_in_background() else -1)
