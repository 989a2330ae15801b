"""Lets one strategy class serve `lightning.pytorch` and `pytorch_lightning`.

The class derives from the first one's `DDPStrategy`. When a Trainer of the other takes a strategy, the object becomes
one of a twin class, which has that Trainer's `DDPStrategy` in front. So a user's subclass works with both too.
"""

import functools
from typing import Any

from lightning_mp._compat.imports import when_imported
from lightning_mp._compat.trainer import import_patches
from lightning_mp._compat.trainer.namespaces import LIGHTNING, PYTORCH_LIGHTNING, Namespace, namespace
from lightning_mp.integrations.trainer import resuming


def register(strategy: Any) -> None:
    """With each namespace, once the program has imported it."""

    def register_with(name: str) -> None:
        names = namespace(name)
        strategy.register_strategies(names.StrategyRegistry)
        names.DDPStrategy.register(strategy)  # a Trainer checks the class before it hands anything over
        import_patches.prefer_cpu_to_mps(names, strategy.strategy_name)
        import_patches.around_loading(names, resuming.load_file_or_folder)

    register_with(LIGHTNING)
    when_imported(PYTORCH_LIGHTNING, functools.partial(register_with, PYTORCH_LIGHTNING))


def class_for(cls: type, names: Namespace) -> type:
    """The class that a strategy of class `cls` has under a Trainer of this namespace."""
    original = vars(cls).get("twin_of", cls)
    return original if names.name == LIGHTNING else _twin(original)


@functools.cache
def _twin(cls: type) -> type:
    attributes = {"twin_of": cls, "__module__": cls.__module__, "__reduce_ex__": _reduce_twin}
    return type(cls)(cls.__name__, (cls, _both_bases()), attributes)


@functools.cache
def _both_bases() -> type:
    return type("DDPStrategy", (namespace(PYTORCH_LIGHTNING).DDPStrategy, namespace(LIGHTNING).DDPStrategy), {})


def _reduce_twin(strategy: Any, protocol: int) -> tuple:
    """Pickle cannot find a twin class by its name."""
    return _blank_twin, (strategy.twin_of,), strategy.__getstate__()


def _blank_twin(cls: type) -> Any:
    return object.__new__(_twin(cls))
