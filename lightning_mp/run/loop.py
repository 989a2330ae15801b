"""What the engine needs to know of the training loop that drives it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from enum import Enum, auto
from typing import Any


class Goal(Enum):
    """What a run is for. One that trains may evaluate in between."""

    TRAIN = auto()
    EVALUATE = auto()
    PREDICT = auto()


class Loop:
    """A plain loop sets these attributes. An adapter overrides them with properties."""

    optimizers: Sequence[Any] = ()
    schedulers: Sequence[Any] = ()
    updates: int = 0  # the optimizer steps so far
    is_manual: bool = False  # a training step runs backward passes and optimizers itself
    per_rank_modules: tuple[type, ...] = ()  # classes whose attributes must not be broadcast, such as metrics

    def move_module(self) -> None:
        """Called once the module is sharded: move it to this rank's device."""

    def without_logging(self) -> AbstractContextManager:
        """Around a part of a step that runs for the second time."""
        return nullcontext()

    def prepare_dry_run(self) -> None:
        """Called in the dry run's fork: switch off what a step does besides computing, such as logging."""
