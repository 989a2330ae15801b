"""Lets one strategy class serve `lightning.pytorch` and `pytorch_lightning`.

When a Trainer takes a strategy, the object becomes one of a twin class, which has that Trainer's `DDPStrategy` in
front. So a user's subclass works with both too. Only a twin passes for a `DDPStrategy`: a library that finds one
among its arguments would take each process for a replica, which it does not for the strategy's name.
"""

import functools
from typing import Any

from lightning_mp._compat.imports import when_imported
from lightning_mp._compat.trainer import import_patches
from lightning_mp._compat.trainer.namespaces import LIGHTNING, PYTORCH_LIGHTNING, namespace
from lightning_mp.integrations.trainer import resuming


def register(strategy: Any) -> None:
    """With each namespace, once the program has imported it."""

    def register_with(name: str) -> None:
        names = namespace(name)
        strategy.register_strategies(names.StrategyRegistry)
        names.ParallelStrategy.register(strategy)  # a Trainer checks the class before it hands anything over
        import_patches.prefer_cpu_to_mps(names, strategy.strategy_name)
        import_patches.around_loading(names, resuming.load_file_or_folder)

    register_with(LIGHTNING)
    import_patches.hide_from_isinstance(
        namespace(LIGHTNING).DDPStrategy, lambda cls: strategy in cls.__mro__ and not hasattr(cls, "twin_of")
    )
    when_imported(PYTORCH_LIGHTNING, functools.partial(register_with, PYTORCH_LIGHTNING))


def class_for(cls: type, name: str) -> type:
    """The class that a strategy of class `cls` has under a Trainer of this namespace."""
    return _twin(vars(cls).get("twin_of", cls), name)


@functools.cache
def _twin(cls: type, name: str) -> type:
    attributes = {"twin_of": cls, "__module__": cls.__module__, "__reduce_ex__": _reduce_twin}
    attributes["__qualname__"] = f"{cls.__qualname__}.<locals>.twin"  # so that LightningCLI does not offer it
    return type(cls)(cls.__name__, (cls,) if name == LIGHTNING else (cls, _both_bases()), attributes)


@functools.cache
def _both_bases() -> type:
    return type("DDPStrategy", (namespace(PYTORCH_LIGHTNING).DDPStrategy, namespace(LIGHTNING).DDPStrategy), {})


def _reduce_twin(strategy: Any, protocol: int) -> tuple:
    """Pickle cannot find a twin class by its name. The accelerator in the state makes the copy a twin again."""
    return _blank_twin, (strategy.twin_of,), strategy.__getstate__()


def _blank_twin(cls: type) -> Any:
    return object.__new__(cls)
