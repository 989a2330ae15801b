"""The learning rate of a run that resumes. Lightning restores the checkpoint's, whatever the module asks for."""

from collections.abc import Callable
from typing import Any

from lightning_mp._compat.notices import rank_zero_warn


def override(rate: float, trainer: Any, _: Any) -> None:
    """The hook `on_train_start`. It replaces the checkpoint's rate with `rate`, at the same point of the warm-up."""
    for group in trainer.optimizers[0].param_groups:
        group["lr"] *= rate / group.get("initial_lr", group["lr"])
        if "initial_lr" in group:
            group["initial_lr"] = rate


def warning_hooks() -> dict[str, Callable]:
    """Returns callback hooks that warn if the checkpoint replaces the rate of a module with unknown schedulers."""
    asked, restored = list[float](), list[float]()

    def compare(trainer: Any, *_: Any) -> None:
        """Compares at the first batch, when the module's own hooks have had the chance to set the rate."""
        for own, stored, now in zip(asked, restored, _base_rates(trainer) if asked else ()):
            if own != stored == now:
                rank_zero_warn(
                    f"The run goes on with the checkpoint's learning rate, {stored:g}, and not with the module's, "
                    f"{own:g}. If you mean to change it, set the optimizer's `lr` in the module's `on_train_start`, "
                    "and under a scheduler also its `initial_lr` and the scheduler's `base_lrs`."
                )
        asked.clear()

    return {
        "on_fit_start": lambda trainer, _: asked.extend(_base_rates(trainer)),
        "on_train_start": lambda trainer, _: restored.extend(_base_rates(trainer)),
        "on_train_batch_start": compare,
    }


def _base_rates(trainer: Any) -> list[float]:
    groups = (group for optimizer in trainer.optimizers for group in optimizer.param_groups)
    return [float(group.get("initial_lr", group.get("lr")) or 0) for group in groups]
