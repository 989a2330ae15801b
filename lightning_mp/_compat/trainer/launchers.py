"""Changes to the strategy's own launcher. They are pickled with it, for processes that are spawned."""

from collections.abc import Callable
from functools import partial
from typing import Any


def around_calls(launcher: Any, wrapper: Callable) -> None:
    """Each process runs a Trainer call as `wrapper(trainer, function, *args)`."""
    launcher.launch = partial(_launch, launcher, wrapper)


def _launch(
    launcher: Any, wrapper: Callable, function: Callable, *args: Any, trainer: Any = None, **kwargs: Any
) -> Any:
    wrapped = function if trainer is None else partial(wrapper, trainer, function)
    return type(launcher).launch(launcher, wrapped, *args, trainer=trainer, **kwargs)


def before_results(launcher: Any, hook: Callable) -> None:
    """Spawned and forked ranks call `hook(trainer)` before their results go to the parent."""
    launcher._collect_rank_zero_results = partial(_collect, launcher, hook)


def _collect(launcher: Any, hook: Callable, trainer: Any, results: Any) -> Any:
    hook(trainer)
    return type(launcher)._collect_rank_zero_results(launcher, trainer, results)
