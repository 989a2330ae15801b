"""Ends a job that has diverged, before it overwrites a good checkpoint. All ranks call these functions."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from torch.nn.parameter import is_lazy

SAVE_EVERY = 500  # steps
_NORM_STATISTICS = ("running_mean", "running_var")  # Other buffers may hold NaN on purpose.
_REMEDY = "Lower the learning rate, or clip with ++trainer.gradient_clip_val=1."


def check_step(trainer: Trainer, _: Any, outputs: Any, *__: Any) -> None:
    """The hook `on_train_batch_end`. It allows any loss under a gradient scaler, which skips non-finite steps."""
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
    has_scaler = getattr(trainer.precision_plugin, "scaler", None) is not None
    if isinstance(loss, torch.Tensor) and not has_scaler and not loss.isfinite().all():
        raise FloatingPointError(f"The loss became {loss.sum().item()} in step {trainer.global_step}. {_REMEDY}")
    if trainer.global_step and trainer.global_step % SAVE_EVERY == 0:
        _check_weights(trainer)


def check_test(trainer: Trainer, metrics: dict[str, float]) -> None:
    """Raises on all ranks if a test loss is not finite on any."""
    bad = [f"{name} is {x}" for name, x in metrics.items() if "loss" in name.lower() and not math.isfinite(x)]
    if trainer.strategy.reduce_boolean_decision(bool(bad), all=False):
        cause = bad[0] if bad else "Another rank's test loss is not finite"
        raise FloatingPointError(f"{cause}, so the model is of no use. {_REMEDY}")


def save_last(trainer: Trainer, logged: dict[str, float], folder: Path) -> None:
    """Saves last.ckpt after `fit`. If a logged loss is NaN, it saves diverged.ckpt instead and raises.

    An infinite loss passes, since a module may log one as its best so far.
    """
    _check_weights(trainer)
    bad = [name for name, value in logged.items() if "loss" in name.lower() and math.isnan(value)]
    has_diverged = trainer.strategy.reduce_boolean_decision(bool(bad), all=False)
    path = folder / ("diverged.ckpt" if has_diverged else "last.ckpt")
    trainer.save_checkpoint(path, weights_only=False)
    if has_diverged:
        name = bad[0] if bad else "Another rank's logged loss"
        raise FloatingPointError(f"{name} is nan. The run's last state is in {path}. {_REMEDY}")


def _check_weights(trainer: Trainer) -> None:
    """Catches divergence in a module that neither returns its loss nor logs it under that name."""
    module = trainer.lightning_module
    trained = [(name, each) for name, each in module.named_parameters() if each.requires_grad]
    statistics = [(name, each) for name, each in module.named_buffers() if name.endswith(_NORM_STATISTICS)]
    for name, weight in trained + statistics:
        if not is_lazy(weight) and weight.detach().isnan().any():
            raise FloatingPointError(f"{name} has become NaN by step {trainer.global_step}. {_REMEDY}")
