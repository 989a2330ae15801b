"""Ends a job that has diverged, before it overwrites a good checkpoint."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy

SAVE_EVERY = 500  # steps
_REMEDY = "Lower the learning rate, or clip with ++trainer.gradient_clip_val=1."


def checked(metrics: dict[str, float]) -> dict[str, float]:
    """An infinite one may be meant, as the best so far."""
    for name, value in metrics.items():
        if "loss" in name.lower() and math.isnan(value):
            raise FloatingPointError(f"{name} is {value}, so the model is of no use. {_REMEDY}")
    return metrics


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
