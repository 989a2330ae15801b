"""Signals wait for the next batch or the end of the Trainer call, where all ranks act on them together and can save."""

import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack
from enum import IntEnum
from functools import partial
from typing import Any

import torch
from lightning.fabric.plugins import ClusterEnvironment
from lightning.fabric.plugins.environments import SLURMEnvironment
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_mp.comm.group import Group
from lightning_mp.strategy import validation

_PATIENCE_SECONDS = 10.0  # of Ctrl-C, if no batch begins


class _Position(IntEnum):
    """Where a rank is in an evaluation loop."""

    BATCH = 0
    END_OF_LOADER = 1
    END_OF_LOOP = 2


def _can_set_handlers() -> bool:
    return threading.current_thread() is threading.main_thread()


class EarlyRequeue:
    """Notes SLURM's requeue signal during setup, when Lightning has no handler yet and it would kill the process."""

    def __init__(self) -> None:
        self._number: int | None = None
        self._received: set[int] = set()

    def hold(self, environment: ClusterEnvironment) -> None:
        if isinstance(environment, SLURMEnvironment) and environment.auto_requeue and _can_set_handlers():
            number = environment.requeue_signal
            if number is not None and signal.getsignal(number) == signal.SIG_DFL:
                self._number = number
                signal.signal(number, lambda number, _: self._received.add(number))

    def release(self) -> set[int]:
        """Returns what has arrived."""
        if self._number is not None:
            signal.signal(self._number, signal.SIG_DFL)
        received, self._number, self._received = self._received, None, set()
        return received


class Signals:
    def __init__(self, trainer: Trainer, world: Group) -> None:
        self._trainer, self._world = trainer, world
        requeue = getattr(trainer._accelerator_connector.cluster_environment, "requeue_signal", None)
        self._numbers = [*filter(None, [requeue]), signal.SIGINT, signal.SIGTERM]  # save before stopping
        self._received: set[int] = set()
        self._handlers: dict[int, Any] = {}
        self._timer: threading.Timer | None = None
        self._undo = ExitStack()

    def install(self, early: EarlyRequeue) -> None:
        """Take the signals over once Lightning sets its handlers, and look at them in the evaluation loops too."""
        trainer = self._trainer
        self._wrap(trainer._signal_connector, "register_signal_handlers", partial(self._take_over, early))
        self._wrap(trainer.fit_loop.epoch_loop.val_loop, "run", partial(validation.run, trainer))
        for loop in (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
            self._wrap(loop, "_evaluation_step", partial(self._evaluate, _Position.BATCH))
            self._wrap(loop, "_store_dataloader_outputs", partial(self._evaluate, _Position.END_OF_LOADER))
            self._wrap(loop, "on_run_end", partial(self._evaluate, _Position.END_OF_LOOP))
        self._wrap(trainer.predict_loop, "_predict_step", partial(self._evaluate, _Position.BATCH))
        self._wrap(trainer.predict_loop, "on_run_end", partial(self._evaluate, _Position.END_OF_LOOP))

    def remove(self) -> None:
        self._undo.close()
        self._cancel_timer()
        if self._handlers:
            # Back to the program's own handlers. Lightning's would start collectives on one rank during the teardown.
            self._trainer._signal_connector.teardown()
        late, self._received, self._handlers = self._received, set(), {}
        if not self._trainer.interrupted:
            for number in late:
                signal.raise_signal(number)

    def act(self) -> None:
        """Collective. It takes the place of the broadcast with which Lightning begins a training step."""
        self._handle(self._poll("the start of a training step")[0])

    def act_at_the_end(self) -> None:
        """Collective, unless the Trainer call has failed."""
        if not self._trainer.interrupted and not self._world.health.broken:
            self._handle(self._poll("the end of a Trainer call")[0])

    def _wrap(self, owner: Any, name: str, wrapper: Callable) -> None:
        """Until `remove`, the method calls `wrapper` with itself as the first argument."""
        if name in vars(owner):
            self._undo.callback(setattr, owner, name, vars(owner)[name])
        else:
            self._undo.callback(delattr, owner, name)
        setattr(owner, name, partial(wrapper, getattr(owner, name)))

    def _take_over(self, early: EarlyRequeue, register_lightnings: Callable[[], None]) -> None:
        self._received |= early.release()
        register_lightnings()
        for number in self._numbers:
            if _can_set_handlers() and callable(signal.getsignal(number)):
                self._handlers[number] = signal.signal(number, self._receive)

    def _receive(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT and self._timer is not None:  # the second Ctrl-C, or the timer's
            self._handlers[number](number, frame)
        elif number == signal.SIGINT:
            self._timer = threading.Timer(_PATIENCE_SECONDS, signal.pthread_kill, (threading.get_ident(), number))
            self._timer.daemon = True
            self._timer.start()
        self._received.add(number)

    def _poll(self, what: str, position: _Position = _Position.BATCH) -> tuple[list[int], _Position]:
        """Collective. The signals that any rank has received, and the position of the rank that is furthest behind."""
        flags = [number in self._received for number in self._numbers] + [each == position for each in _Position]
        counts = self._world.sum_(torch.tensor(flags, dtype=torch.int32, device="cpu"), what).tolist()
        numbers = [number for number, count in zip(self._numbers, counts) if count]
        return numbers, next(each for each, count in zip(_Position, counts[len(self._numbers) :]) if count)

    def _evaluate(self, position: _Position, proceed: Callable, *args: Any, **kwargs: Any) -> Any:
        """Replicas may have different numbers of batches, so one that is ahead answers until the others catch up."""
        while True:
            numbers, slowest = self._poll("the next batch of an evaluation", position)
            if numbers and slowest == _Position.BATCH:  # with no batch left, let the loop report and save its results
                with validation.rewound(self._trainer):
                    self._handle(numbers)
            if slowest == position:
                return proceed(*args, **kwargs)

    def _handle(self, numbers: list[int]) -> None:
        connector = self._trainer._signal_connector
        for number in numbers:
            if number == signal.SIGINT:
                self._cancel_timer()
            if number == signal.SIGTERM:  # Lightning's own handler would start a broadcast that nobody answers
                connector.received_sigterm = True
                if callable(users := connector._original_handlers.get(number)):
                    users(number, None)  # type: ignore[arg-type]
                raise SIGTERMException
            if number in self._handlers:
                self._handlers[number](number, None)
            elif number == signal.SIGINT:
                raise KeyboardInterrupt
            self._received.discard(number)  # only now: a signal to all ranks may reach this one during the save

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
