"""Keeps the replicas' all-gathers and reduce-scatters in one order, though each replica may take its own branch.

A replica that needs a transfer requests it at a roll call. The others join that roll call when they need a transfer
themselves, or before they enter any other collective. Then all replicas make all the transfers that were requested.

A *segment* is the code between two points at which the replicas wait for each other. It usually needs the same
transfers in every step. It then gets a schedule, which every replica follows without roll calls, and so can prefetch.
A replica that skips some transfers joins them when it next needs one. A replica that needs an unscheduled transfer
first finishes the schedule, with zeros for the gradients that it lacks, and then requests it.
"""

import functools
import operator
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from lightning_mp._compat.dispatch import without_torch_function
from lightning_mp._compat.recomputation import unrecorded
from lightning_mp.comm.mesh import Mesh
from lightning_mp.params.fsdp.schedule import Kind, Schedule, ScheduleCache, Transfer
from lightning_mp.params.fsdp.weights import Reductions, Weights
from lightning_mp.tensor import effects
from lightning_mp.tensor.fingerprints import Fingerprint, are_alike

_NO_VALUES: Fingerprint = (0, [])
_NO_SCHEDULE = Schedule((), (), 0)


class _Waiting(NamedTuple):
    """The answer at a roll call of a replica that needs no transfer."""

    tag: str
    values: Fingerprint
    may_go_on: bool  # whether it continues without the others if they wait for something else
    has_followed: bool  # whether it has needed every scheduled transfer
    used: int  # a bit for each weight for which it has computed a gradient
    edits: int  # a checksum of `Scheduler.edits`


@dataclass
class _Segment:
    """This replica's progress through the current segment."""

    key: tuple[str, int]  # the phase of the step, and how many segments of that phase came before
    schedule: Schedule
    reductions: Reductions
    position: int = 0  # of the next transfer in the schedule
    has_followed: bool = True
    used: int = 0
    requested: list[Transfer] = field(default_factory=list)  # by any replica, at roll calls
    prefetched: dict[int, Callable[[], Tensor]] = field(default_factory=dict)  # by their positions


class Scheduler:
    def __init__(self, mesh: Mesh, weights: Weights) -> None:
        self._mesh = mesh
        # In a step this replica joins the transfers that others request. This changes only when all have just met.
        self.is_in_step = False
        self.is_busy = False  # whether the scheduler is running its own collectives
        self.edits = Counter[str]()  # by the tensor's label, since the replicas last waited for each other
        self.accumulating: set[int] = set()  # the weights whose `.grad` DDP would not have averaged yet
        self._gradient_hooks: OrderedDict[int, Callable[[], None]] = OrderedDict()
        self.set_weights(weights)

    def set_weights(self, weights: Weights) -> None:
        """Starts over, without schedules. The replicas must have just waited for each other."""
        self._weights, self._schedules = weights, ScheduleCache()
        self.accumulating.clear()
        self.clear_cache()
        self.begin("")

    def register_gradient_hook(self, hook: Callable[[], None]) -> RemovableHandle:
        """Calls `hook` before each gradient of this replica is reduced."""
        handle = RemovableHandle(self._gradient_hooks)
        self._gradient_hooks[handle.id] = hook
        return handle

    # Phases and segments

    @contextmanager
    def in_step(self, phase: str) -> Iterator[None]:
        """Collective. Runs a phase of a training step, at whose end the replicas wait for each other."""
        outer = self._segment.key
        self.begin(phase)
        self.is_in_step = True
        try:
            yield
            self.wait(f"the end of {phase}")
        except BaseException:
            self.clear_cache()
            raise
        finally:
            self.is_in_step = False
            self.begin(*outer)

    def begin(self, phase: str, number: int = 0) -> None:
        """Starts a segment. The replicas must have just waited for each other."""
        schedule = self._schedules.schedules.get((phase, number), _NO_SCHEDULE)
        self._segment = _Segment((phase, number), schedule, Reductions(self._weights))

    def _end_segment(self, answers: list[_Waiting]) -> None:
        segment, weights = self._segment, self._weights
        segment.reductions.finish()
        segment.reductions.drop_unused(functools.reduce(operator.or_, (each.used for each in answers)))
        if self._schedules.record(segment.key, segment.requested, any(each.has_followed for each in answers)):
            window = weights.window if weights.can_overlap else 0
            self._schedules.schedules[segment.key] = Schedule(segment.requested, weights.gathered_bytes, window)
        phase, number = segment.key
        self.begin(phase, number + 1)

    # What a replica can ask for

    def gather(self, transfer: Transfer, cache: bool) -> Tensor:
        """Returns the gathered tensor, which must not be edited. With `cache`, a later use may get it again."""
        value, weights = self._cache.pop(transfer, None), self._weights
        if value is None:
            value = self._make(transfer, None)
            assert value is not None
        else:
            self._cached_bytes -= value.nbytes
        if cache and transfer.kind == Kind.WEIGHT and not weights.has_mirror(transfer.weight):
            # Without overlap, the cache also gets the budgets for prefetching and for pending reduce-scatters.
            budget = weights.window if weights.can_overlap else 3 * weights.window
            while self._cache and self._cached_bytes + value.nbytes > budget:
                self._cached_bytes -= self._cache.pop(next(iter(self._cache))).nbytes
            self._cache[transfer] = value
            self._cached_bytes += value.nbytes
        return value

    def clear_cache(self) -> None:
        """Frees the cached weights. It must be called whenever the weights may change."""
        self._cache: dict[Transfer, Tensor] = {}  # The most recently used comes last.
        self._cached_bytes = 0

    def reduce(self, index: int, gradient: Tensor) -> None:
        """Adds the mean of the replicas' gradients to the weight's `.grad`, by the next `wait` at the latest."""
        for hook in self._gradient_hooks.values():
            hook()
        self._segment.used |= 1 << index
        self.accumulating.add(index)
        self._make(Transfer(Kind.REDUCTION, index), gradient)

    def finish_reductions(self) -> None:
        """Waits for the reduce-scatters that have started. The replicas need not meet for that."""
        with self._communicating():
            self._segment.reductions.finish()

    def finish_accumulating(self) -> None:
        """Collective. Ends a backward pass after which DDP would have averaged the gradients."""
        self.wait("averaging gradients")
        self.accumulating.clear()

    def wait(self, tag: str, values: Fingerprint = _NO_VALUES, may_go_on: bool = False) -> bool:
        """Joins the other replicas' transfers until all wait for `tag`. Returns whether their `values` are alike.

        With `may_go_on` it also returns, with False, if the others wait for something else.
        """
        segment = self._segment
        with self._communicating():
            self._skip_to(len(segment.schedule.transfers))
            mine = _Waiting(tag, values, may_go_on, segment.has_followed, segment.used, effects.checksum(self.edits))
            while True:
                by_replica, requests = self._roll_call(mine)
                for transfer in requests:
                    self._run(transfer, None)
                if requests:
                    continue
                answers = list(by_replica.values())
                if all(each.tag == tag for each in answers):
                    if any(each.edits != mine.edits for each in answers):
                        self._fail_on_edits()
                    self.edits.clear()
                    self._end_segment(answers)
                    return all(are_alike(answers[0].values, each.values) for each in answers)
                if may_go_on:
                    return False
                if not any(each.may_go_on for each in answers):
                    self._fail_on_tags(by_replica)

    def _fail_on_tags(self, by_replica: dict[int, _Waiting]) -> NoReturn:
        firsts: dict[str, int] = {}
        for replica, each in by_replica.items():
            firsts.setdefault(each.tag, replica)
        listed = ", ".join(f"replica {replica} is at '{tag}'" for tag, replica in firsts.items())
        self._mesh.health.fail(
            f"The replicas are out of step: {listed}. With shard_weights=True each replica may use the weights as it "
            "likes. But all must make the same collective calls, backward passes, optimizer steps and edits of "
            "weights, and all must take part in reading an optimizer's state or a copy of a weight."
        )

    def _fail_on_edits(self) -> NoReturn:
        by_replica = self._mesh.data.gather_objects(self.edits, "comparing the edits of FSDP-sharded tensors")
        label, counts = effects.first_difference(by_replica)
        self._mesh.health.fail(
            f"The replicas edited {label} {counts} times. Each holds only a shard of it, so all must make every edit. "
            "An optimizer need not split its work by rank: shard_weights=True already does that."
        )

    # Making the transfers

    def _communicating(self) -> AbstractContextManager:
        """Hides the scheduler's own work from autograd, from torch function modes and from `before_collective`."""
        return nullcontext() if self.is_busy else self._busy()

    @contextmanager
    def _busy(self) -> Iterator[None]:
        self.is_busy = True
        try:
            with (
                torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext(),
                torch.set_grad_enabled(False),
                without_torch_function(),
                unrecorded(),
            ):
                yield
        finally:
            self.is_busy = False

    def _make(self, needed: Transfer, gradient: Tensor | None) -> Tensor | None:
        """Makes a transfer that this replica needs, as part of the schedule or by a request. Returns its result."""
        scheduled, result = self._segment.schedule.transfers, None
        with self._communicating():
            for position in range(self._segment.position, len(scheduled)):
                if scheduled[position] == needed:
                    self._skip_to(position)
                    return self._run_next(gradient)
            self._skip_to(len(scheduled))
            for transfer in self._roll_call(needed)[1]:
                if transfer == needed:
                    result = self._run(transfer, gradient)
                else:
                    self._run(transfer, None)
        return result

    def _skip_to(self, position: int) -> None:
        """Joins scheduled transfers that this replica does not need."""
        while self._segment.position < position:
            self._segment.has_followed = False
            self._run_next(None)

    def _run_next(self, gradient: Tensor | None) -> Tensor | None:
        """Starts the prefetches that are due, and makes the next scheduled transfer."""
        segment = self._segment
        position, transfers = segment.position, segment.schedule.transfers
        segment.position += 1
        for later in segment.schedule.starts[position]:
            if not self._weights.has_mirror(transfers[later].weight):
                segment.prefetched[later] = self._start_gathering(transfers[later])
        wait = segment.prefetched.pop(position, None)
        return self._run(transfers[position], gradient) if wait is None else wait()

    def _run(self, transfer: Transfer, gradient: Tensor | None) -> Tensor | None:
        if transfer.kind != Kind.REDUCTION:
            return self._start_gathering(transfer)()
        self._segment.reductions.start(transfer.weight, gradient)
        return None

    def _start_gathering(self, transfer: Transfer) -> Callable[[], Tensor]:
        if transfer.kind == Kind.GRADIENT:
            self._segment.reductions.finish()
        return self._weights.start_gathering(transfer)

    def _roll_call(self, answer: _Waiting | Transfer) -> tuple[dict[int, _Waiting], list[Transfer]]:
        """Returns the distinct answers of the replicas that wait, and the transfers that all must now make."""
        # Plain tuples are quicker to pickle, and their length tells the two kinds apart.
        answers = self._mesh.data.distinct(tuple(answer), "asking the replicas for weights")
        waiting = {replica: _Waiting(*each) for replica, each in answers.items() if len(each) == len(_Waiting._fields)}
        requests = list(dict.fromkeys(Transfer(*each) for replica, each in answers.items() if replica not in waiting))
        self._segment.requested += requests
        return waiting, requests
