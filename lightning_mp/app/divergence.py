"""Ends a job that has diverged, before it overwrites a good checkpoint."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.nn.parameter import is_lazy

SAVE_EVERY = 500  # steps
_OF_NORMS = ("running_mean", "running_var")  # another buffer may hold NaN on purpose
_REMEDY = "Lower the learning rate, or clip with ++trainer.gradient_clip_val=1."


def checked(trainer: Any, results: dict[str, float]) -> dict[str, float]:
    """On all ranks, after a test."""
    lost = [f"{name} is {x}" for name, x in results.items() if "loss" in name.lower() and not math.isfinite(x)]
    if trainer.strategy.reduce_boolean_decision(bool(lost), all=False):
        cause = lost[0] if lost else "Another rank's test loss is not finite"
        raise FloatingPointError(f"{cause}, so the model is of no use. {_REMEDY}")
    return results


def save_last(trainer: Any, logged: dict[str, float], folder: Path) -> None:
    """On all ranks, after `fit`. An infinite loss among `logged` may be meant, as the best so far."""
    check_weights(trainer, trainer.lightning_module)
    lost = [name for name, value in logged.items() if "loss" in name.lower() and math.isnan(value)]
    has_diverged = trainer.strategy.reduce_boolean_decision(bool(lost), all=False)
    path = folder / ("diverged.ckpt" if has_diverged else "last.ckpt")
    trainer.save_checkpoint(path, weights_only=False)
    if has_diverged:
        name = lost[0] if lost else "Another rank's logged loss"
        raise FloatingPointError(f"{name} is nan. The run's last state is in {path}. {_REMEDY}")


def check_weights(trainer: Any, module: torch.nn.Module) -> None:
    """On all ranks. A step need not return its loss, nor log it under that name."""
    trained = [(name, each) for name, each in module.named_parameters() if each.requires_grad]
    statistics = [(name, each) for name, each in module.named_buffers() if name.endswith(_OF_NORMS)]
    for name, weight in trained + statistics:
        if not is_lazy(weight) and weight.detach().isnan().any():
            raise FloatingPointError(f"{name} has become NaN by step {trainer.global_step}. {_REMEDY}")


def stop_if_diverged(trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
    """After each batch. A gradient scaler skips steps whose loss is not finite, and they pass."""
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
    has_scaler = getattr(trainer.precision_plugin, "scaler", None) is not None
    if isinstance(loss, torch.Tensor) and not has_scaler and not loss.isfinite().all():
        raise FloatingPointError(f"The loss became {loss.sum().item()} in step {trainer.global_step}. {_REMEDY}")
    if trainer.global_step and trainer.global_step % SAVE_EVERY == 0:
        check_weights(trainer, module)
