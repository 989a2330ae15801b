"""Lightning reduces a logged value later than the hook that has logged it. These patches connect the two."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any

from lightning.pytorch import Trainer

from lightning_mp._compat.patches import Patches
from lightning_mp._compat.trainer.namespaces import namespace_of


def _results(trainer: Trainer) -> Any:
    return import_module(f"{namespace_of(trainer).name}.trainer.connectors.logger_connector.result")


def keep_origins(
    patches: Patches, trainer: Trainer, origin: Callable[[], Any], reducing: Callable[[Any], AbstractContextManager]
) -> None:
    """Stores `origin()` with each logged value, and reduces the value for its epoch inside `reducing(that origin)`."""
    results = _results(trainer)
    log, get_cache = results._ResultMetric.forward, results._ResultCollection._get_cache

    def forward(result: Any, *args: Any) -> None:
        result.origin = origin()
        log(result, *args)

    def get(result: Any, on_step: bool) -> Any:
        if on_step:
            return get_cache(result, on_step)
        with reducing(getattr(result, "origin", None)):
            return get_cache(result, on_step)

    patches.set(results._ResultMetric, "forward", forward)
    patches.set(results._ResultCollection, "_get_cache", staticmethod(get))


def advise_sync_dist_if(patches: Patches, trainer: Trainer, is_needed: Callable[[], bool]) -> None:
    """Lets Lightning recommend `sync_dist=True` only while `is_needed()`."""
    patches.set(_results(trainer), "_distributed_is_initialized", is_needed)
