"""Ends a job whose loss is no longer finite."""

import math
from collections.abc import Mapping
from typing import Any

import torch

_REMEDY = "Lower the learning rate, or clip with ++trainer.gradient_clip_val=1."


def finite(metrics: dict[str, float]) -> dict[str, float]:
    for name, value in metrics.items():
        if "loss" in name and not math.isfinite(value):
            raise FloatingPointError(f"{name} is {value}, so the model is of no use. {_REMEDY}")
    return metrics


def stop_if_diverged(trainer: Any, _: Any, outputs: Any, *__: Any) -> None:
    """It runs before a checkpoint is saved. A gradient scaler skips such steps, and they pass."""
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
    has_scaler = getattr(trainer.precision_plugin, "scaler", None) is not None
    if isinstance(loss, torch.Tensor) and not has_scaler and not loss.isfinite().all():
        raise FloatingPointError(f"The loss became {loss.sum().item()} in step {trainer.global_step}. {_REMEDY}")
