"""Changes to the strategy's own launcher. They are instance attributes, so they travel with it to spawned processes."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch.strategies import launchers

MultiProcessingLauncher = launchers._MultiProcessingLauncher


def customize(launcher: Any, around_call: Callable, before_results: Callable) -> None:
    """Makes each process run a Trainer call as `around_call(trainer, function, *args)`.

    Spawned and forked ranks also call `before_results(trainer)` before their results go to the parent.
    """
    launcher.launch = partial(_launch, launcher, around_call)
    if hasattr(launcher, "_collect_rank_zero_results"):
        launcher._collect_rank_zero_results = partial(_collect, launcher, before_results)


def plain_copy(launcher: Any) -> Any:
    """Returns a copy for a pickle, without the changes of `customize` and without the running processes."""
    plain = copy.copy(launcher)
    vars(plain).pop("launch", None)
    vars(plain).pop("_collect_rank_zero_results", None)
    plain.procs = []
    return plain


def _launch(
    launcher: Any, wrapper: Callable, function: Callable, *args: Any, trainer: Any = None, **kwargs: Any
) -> Any:
    wrapped = function if trainer is None else partial(wrapper, trainer, function)
    return type(launcher).launch(launcher, wrapped, *args, trainer=trainer, **kwargs)


def _collect(launcher: Any, hook: Callable, trainer: Any, results: Any) -> Any:
    hook(trainer)
    return type(launcher)._collect_rank_zero_results(launcher, trainer, results)
