"""What Lightning's handler of SLURM's requeue signal saves before it runs `scontrol requeue`.

Like those of `resuming.py`, the patch is made on import and leaves the Trainers of other strategies to Lightning.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector

from lightning_mp.integrations.trainer.adapt import setting
from lightning_mp.integrations.trainer.checkpoints import CheckpointHooks

_lightnings_handler = _SignalConnector._slurm_sigusr_handler_fn


def install() -> None:
    _SignalConnector._slurm_sigusr_handler_fn = _handler  # type: ignore[assignment, method-assign]


def _handler(connector: _SignalConnector, number: int, frame: Any) -> None:
    trainer = connector.trainer
    if not isinstance(trainer.strategy, CheckpointHooks):
        return _lightnings_handler(connector, number, frame)
    with setting(trainer, "save_checkpoint", partial(_save, trainer.strategy, trainer.save_checkpoint)):
        return _lightnings_handler(connector, number, frame)


def _save(strategy: CheckpointHooks, save: Callable[[str], None], path: str) -> None:
    # Only `fit` makes optimizers. A checkpoint without its progress would be the newest, and restart the training.
    if strategy.optimizers:
        save(path)
    strategy._finish_writing(path)  # SLURM may end the job as soon as it is requeued
