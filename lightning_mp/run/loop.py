"""What the engine needs to know of the training loop that drives it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from enum import Enum, auto
from typing import Any


class Goal(Enum):
    """What a run is for. A training run may also evaluate."""

    TRAIN = auto()
    EVALUATE = auto()
    PREDICT = auto()


class Loop:
    """A plain loop sets these attributes. An integration overrides them with properties."""

    optimizers: Sequence[Any] = ()
    schedulers: Sequence[Any] = ()
    updates: int = 0  # the number of optimizer steps so far
    is_manual: bool = False  # whether the training step runs backward passes and optimizers itself
    per_rank_modules: tuple[type, ...] = ()  # classes whose attributes must not be broadcast, such as metrics

    def move_module(self) -> None:
        """Moves the module to this rank's device. The engine calls it once the module is sharded."""

    def without_logging(self) -> AbstractContextManager:
        """Returns a context that suppresses logging, for a block that is being recomputed."""
        return nullcontext()

    def prepare_dry_run(self) -> None:
        """Switches off a step's side effects, such as logging. The engine calls it in the dry run's fork."""
