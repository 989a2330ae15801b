"""Signals wait for the start of the next training step, where all ranks act on them together and can still save."""

import signal
import threading
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_mp.comm.group import Group

_PATIENCE_SECONDS = 10.0  # of Ctrl-C, if no step begins


class Signals:
    def __init__(self, trainer: Trainer, world: Group) -> None:
        self._trainer, self._world = trainer, world
        requeue = getattr(trainer._accelerator_connector.cluster_environment, "requeue_signal", None)
        self._numbers = [signal.SIGINT, signal.SIGTERM, *filter(None, [requeue])]
        self._received: set[int] = set()
        self._handlers: dict[int, Any] = {}
        self._timer: threading.Timer | None = None

    def install(self) -> None:
        """Call it after Lightning has set its own handlers."""
        if threading.current_thread() is threading.main_thread() and not self._handlers:
            for number in self._numbers:
                if callable(signal.getsignal(number)):
                    self._handlers[number] = signal.signal(number, self._receive)

    def remove(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        for number, handler in self._handlers.items():
            if signal.getsignal(number) == self._receive:
                signal.signal(number, handler)
        self._handlers = {}

    def act(self) -> None:
        """Collective. It takes the place of the broadcast with which Lightning begins a step."""
        received, self._received = self._received, set()
        flags = torch.tensor([number in received for number in self._numbers], dtype=torch.int32, device="cpu")
        for number, count in zip(self._numbers, self._world.sum_(flags, "the start of a training step").tolist()):
            if count:
                self._handle(number)

    def _receive(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT and self._timer is not None:  # the second Ctrl-C, or the timer's
            self._handlers[number](number, frame)
        elif number == signal.SIGINT:
            self._timer = threading.Timer(_PATIENCE_SECONDS, signal.pthread_kill, (threading.get_ident(), number))
            self._timer.daemon = True
            self._timer.start()
        self._received.add(number)

    def _handle(self, number: int) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        connector = self._trainer._signal_connector
        if number == signal.SIGTERM:  # Lightning's own handler would start a broadcast that nobody answers
            connector.received_sigterm = True
            if callable(users := connector._original_handlers.get(number)):
                users(number, None)  # type: ignore[arg-type]
            raise SIGTERMException
        if number in self._handlers:
            self._handlers[number](number, None)
        elif number == signal.SIGINT:
            raise KeyboardInterrupt
