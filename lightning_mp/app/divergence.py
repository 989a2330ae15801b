"""Ends a job that has diverged, before it overwrites a good checkpoint."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.nn.parameter import is_lazy

SAVE_EVERY = 500  # steps
_REMEDY = "Lower the learning rate, or clip with ++trainer.gradient_clip_val=1."


def checked(results: dict[str, float]) -> dict[str, float]:
    """Those of a test."""
    for name, value in results.items():
        if "loss" in name.lower() and not math.isfinite(value):
            raise FloatingPointError(f"{name} is {value}, so the model is of no use. {_REMEDY}")
    return results


def save_last(trainer: Any, logged: dict[str, float], folder: Path) -> None:
    """On all ranks, after `fit`. An infinite loss among `logged` may be meant, as the best so far."""
    check_weights(trainer, trainer.lightning_module)
    lost = [name for name, value in logged.items() if "loss" in name.lower() and math.isnan(value)]
    has_diverged = trainer.strategy.reduce_boolean_decision(bool(lost), all=False)
    path = folder / ("diverged.ckpt" if has_diverged else "last.ckpt")
    trainer.save_checkpoint(path, weights_only=False)
    if has_diverged:
        raise FloatingPointError(f"{(lost or ['A loss'])[0]} is nan. The run's last state is in {path}. {_REMEDY}")


def check_weights(trainer: Any, module: torch.nn.Module) -> None:
    """On all ranks. A step need not return its loss, nor log it under that name."""
    for name, weight in module.named_parameters():
        if weight.requires_grad and not is_lazy(weight) and weight.detach().isnan().any():
            raise FloatingPointError(f"{name} has become NaN by step {trainer.global_step}. {_REMEDY}")


def stop_if_diverged(trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
    """After each batch. A gradient scaler skips steps whose loss is not finite, and they pass."""
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
    has_scaler = getattr(trainer.precision_plugin, "scaler", None) is not None
    if isinstance(loss, torch.Tensor) and not has_scaler and not loss.isfinite().all():
        raise FloatingPointError(f"The loss became {loss.sum().item()} in step {trainer.global_step}. {_REMEDY}")
    if trainer.global_step and trainer.global_step % SAVE_EVERY == 0:
        check_weights(trainer, module)
