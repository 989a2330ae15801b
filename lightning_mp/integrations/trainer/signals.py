"""Defers signals to the next batch or the end of the Trainer call, where all ranks act in lockstep and can save."""

import secrets
import signal
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_mp._compat.patches import Patches
from lightning_mp._compat.systems import signal_main_thread
from lightning_mp._compat.trainer import run_patches, validation
from lightning_mp._compat.trainer.internals import programs_own_handler, signal_connector
from lightning_mp._compat.trainer.namespaces import namespace_of
from lightning_mp.comm.group import Group
from lightning_mp.comm.meeting import Meeting

_PATIENCE_SECONDS = 10.0  # Ctrl-C takes effect after this time, even if no batch begins.
# Both collectives have one tag, so that ranks at the end of the call can answer ranks that have stopped for a signal.
_END_OR_SIGNAL = "the end of a Trainer call, or a signal"


def _can_set_handlers() -> bool:
    return threading.current_thread() is threading.main_thread()


class EarlyRequeue:
    """Notes SLURM's requeue signal during setup, when Lightning has no handler yet and it would kill the process."""

    def __init__(self) -> None:
        self._number: int | None = None
        self._received: set[int] = set()

    def hold(self, strategy: Any) -> None:
        environment = strategy.cluster_environment
        if (
            isinstance(environment, namespace_of(strategy).SLURMEnvironment)
            and environment.auto_requeue
            and _can_set_handlers()
        ):
            number = environment.requeue_signal
            if number is not None and signal.getsignal(number) == signal.SIG_DFL:
                self._number = number
                signal.signal(number, lambda number, _: self._received.add(number))

    def release(self) -> set[int]:
        """Restores the default handler, and returns the signals that have arrived."""
        if self._number is not None:
            signal.signal(self._number, signal.SIG_DFL)
        received, self._number, self._received = self._received, None, set()
        return received


class Signals:
    """The handlers of one Trainer call. They only note a signal, and `act` later runs the original handler."""

    def __init__(self, trainer: Trainer, world: Group) -> None:
        self._trainer, self._world = trainer, world
        requeue = getattr(trainer.strategy.cluster_environment, "requeue_signal", None)  # type: ignore[attr-defined]
        self._numbers = [*filter(None, [requeue]), signal.SIGINT, signal.SIGTERM]  # Saving comes before stopping.
        self._received: set[int] = set()
        self._handlers: dict[int, Any] = {}
        self._timer: threading.Timer | None = None
        self._patches = Patches()
        self._replica = Group(0, 1, world.health)  # These ranks evaluate in lockstep with this one.
        self._meeting: Meeting | None = None  # It stops several replicas at the same time.
        self._timeout = 0.0
        self._is_waiting = False  # This replica is at the end of the call, and waits for the others.
        self._batches, self._batch_began = 0, 0.0  # They describe the current evaluation.

    def install(self, early: EarlyRequeue, replica: Group | None, timeout: float) -> None:
        """Collective. Takes the signals over once Lightning sets its handlers, and polls them in evaluations too."""
        trainer, self._timeout = self._trainer, timeout
        self._replica = replica or self._replica
        self._plan_a_meeting()
        run_patches.around_signal_handlers(self._patches, trainer, partial(self._take_over, early))
        run_patches.around_evaluations(self._patches, trainer, self._begin_evaluation, self._evaluate)

    def remove(self) -> None:
        self._patches.undo()
        self._cancel_timer()
        if self._handlers:
            # Restore the program's own handlers. Lightning's would start collectives on one rank during the teardown.
            signal_connector(self._trainer).teardown()
        late, self._received, self._handlers = self._received, set(), {}
        if not self._trainer.interrupted:
            for number in late:
                signal.raise_signal(number)

    def act(self) -> None:
        """Collective. Handles the signals of all ranks. It replaces Lightning's broadcast before a training step."""
        numbers, _ = self._poll("the start of a training step")
        self._handle(numbers)

    def act_at_the_end(self) -> None:
        """Handles signals until all replicas have finished. It is collective, unless the Trainer call has failed."""
        others_evaluate = not self._trainer.interrupted and not self._world.health.broken
        while others_evaluate:  # A replica with more batches joins for a signal, and then goes on evaluating.
            self._wait_at_the_end()
            numbers, others_evaluate = self._poll(_END_OR_SIGNAL)
            self._handle(numbers)

    def _wait_at_the_end(self) -> None:
        """Collective. Waits for the other replicas, and asks them to stop early if there is a signal."""
        if self._meeting is None:
            return
        self._is_waiting = True
        try:
            if self._received:
                self._meeting.ask_for()
            if self._replica.rank == 0:
                self._meeting.stay()
            self._world.barrier(_END_OR_SIGNAL)
        finally:
            self._is_waiting = False

    def _take_over(self, early: EarlyRequeue, register_lightnings: Callable[[], None]) -> None:
        self._received |= early.release()
        register_lightnings()
        for number in self._numbers:
            if _can_set_handlers() and callable(signal.getsignal(number)):
                self._handlers[number] = signal.signal(number, self._receive)

    def _receive(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT and self._timer is not None:  # This is the second Ctrl-C, or the timer's.
            self._handlers[number](number, frame)
        elif number == signal.SIGINT:
            self._timer = threading.Timer(_PATIENCE_SECONDS, signal_main_thread, (number,))
            self._timer.daemon = True
            self._timer.start()
        self._received.add(number)
        if self._is_waiting and self._meeting is not None:
            self._meeting.ask_for()

    def _poll(self, tag: str, evaluating: bool = False) -> tuple[list[int], bool]:
        """Collective. Returns the signals that any rank has received, and whether any rank is `evaluating`."""
        received_here = [number in self._received for number in self._numbers]
        *arrived, any_evaluates = self._world.any([*received_here, evaluating], tag)
        if any(arrived) or any_evaluates:
            self._plan_a_meeting()  # A meeting can be used only once.
        return [number for number, flag in zip(self._numbers, arrived) if flag], any_evaluates

    def _plan_a_meeting(self) -> None:
        """Collective. Prepares a meeting under a new name, if there are several replicas."""
        if (replicas := self._world.size // self._replica.size) > 1:
            name = self._world.broadcast_object(secrets.token_hex(8), 0, "preparing for signals")
            self._meeting = Meeting(self._world.health, f"meeting/{name}", replicas, self._timeout)

    def _begin_evaluation(self, proceed: Callable[[], None]) -> None:
        proceed()
        self._batches, self._batch_began = 0, time.monotonic()

    def _evaluate(self, proceed: Callable, *args: Any, **kwargs: Any) -> Any:
        if self._all_stop_here():
            if self._meeting is not None:
                self._world.barrier(_END_OR_SIGNAL)  # It releases the ranks that wait in `_wait_at_the_end`.
            numbers, _ = self._poll(_END_OR_SIGNAL, evaluating=True)
            with validation.rewound(self._trainer):
                self._handle(numbers)
        self._batches, self._batch_began = self._batches + 1, time.monotonic()
        return proceed(*args, **kwargs)

    def _all_stop_here(self) -> bool:
        """Returns whether all ranks stop for a signal before this evaluation batch.

        It is collective within the replica only. Replicas may have different numbers of batches, so they wait for each
        other only after a signal.
        """
        meeting, replica, tag = self._meeting, self._replica, "the next batch of an evaluation"
        is_asked = meeting is not None and replica.rank == 0 and meeting.is_wanted()
        (is_due,) = replica.any([is_asked or bool(self._received)], tag)
        if not is_due or meeting is None:
            return is_due
        if (device := self._trainer.strategy.root_device).type != "cpu":
            torch.accelerator.synchronize(device)  # A queued collective may still need another replica.
        all_are_here = False
        if replica.rank == 0:
            meeting.ask_for()
            all_are_here = meeting.attend(self._batches, time.monotonic() - self._batch_began)
        return replica.broadcast_object(all_are_here, 0, tag)

    def _handle(self, numbers: list[int]) -> None:
        connector = signal_connector(self._trainer)
        for number in numbers:
            if number == signal.SIGINT:
                self._cancel_timer()
            if number == signal.SIGTERM:  # Lightning's own handler would start a broadcast that nobody answers.
                connector.received_sigterm = True
                if callable(users := programs_own_handler(self._trainer, number)):
                    users(number, None)
                raise namespace_of(self._trainer).SIGTERMException
            if number in self._handlers:
                self._handlers[number](number, None)
            elif number == signal.SIGINT:
                raise KeyboardInterrupt
            self._received.discard(number)  # Only now, since this rank's copy may arrive during the save.

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
