"""Lets one strategy class serve `lightning.pytorch` and `pytorch_lightning`.

When a Trainer takes a strategy, the object's class is replaced by a *twin*: a subclass that also derives from that
Trainer's `DDPStrategy`. So a user's subclass works with both namespaces too. Only a twin passes `isinstance(strategy,
DDPStrategy)`. A library that found a `DDPStrategy` among its arguments would take each process for a replica, which it
does not do when it is given the strategy's registered name.
"""

import copy
import copyreg
import functools
from collections.abc import Callable
from typing import Any

from lightning_mp._compat.imports import when_imported
from lightning_mp._compat.trainer import import_patches
from lightning_mp._compat.trainer.namespaces import LIGHTNING, PYTORCH_LIGHTNING, namespace
from lightning_mp.integrations.trainer import resuming
from lightning_mp.integrations.trainer.old_files import suggesting_migration


def register(strategy: Any) -> None:
    """Registers the strategy class with each namespace, once the program has imported that."""

    def register_with(name: str) -> None:
        names = namespace(name)
        strategy.register_strategies(names.StrategyRegistry)
        names.ParallelStrategy.register(strategy)  # A Trainer checks the class before it sets the accelerator.
        import_patches.prefer_cpu_to_mps(names, strategy.strategy_name)
        import_patches.around_loading(names, _load)

    register_with(LIGHTNING)
    import_patches.hide_from_isinstance(
        namespace(LIGHTNING).DDPStrategy, lambda cls: strategy in cls.__mro__ and not hasattr(cls, "twin_of")
    )
    when_imported(PYTORCH_LIGHTNING, functools.partial(register_with, PYTORCH_LIGHTNING))


def _load(lightnings: Callable, path_or_url: Any, *args: Any, **kwargs: Any) -> Any:
    with suggesting_migration(path_or_url):
        return resuming.load_file_or_folder(lightnings, path_or_url, *args, **kwargs)


def class_for(cls: type, name: str) -> type:
    """Returns the twin that a strategy of class `cls` has under a Trainer of this namespace."""
    return _twin(vars(cls).get("twin_of", cls), name)


@functools.cache
def _twin(cls: type, name: str) -> type:
    # Pickle cannot find a twin by its name, so it stores `cls` instead, which `copy.copy` returns as it is. A class can
    # only choose how it is pickled through a metaclass. An unpickled strategy becomes a twin again by its accelerator.
    metaclass = type("Twin", (type(cls),), {})
    copyreg.pickle(metaclass, lambda each: (copy.copy, (cls,)) if "twin_of" in vars(each) else each.__qualname__)  # type: ignore[arg-type]
    attributes = {"twin_of": cls, "__module__": cls.__module__}
    attributes["__qualname__"] = f"{cls.__qualname__}.<locals>.twin"  # This keeps LightningCLI from offering it.
    return metaclass(cls.__name__, (cls,) if name == LIGHTNING else (cls, _both_bases()), attributes)


@functools.cache
def _both_bases() -> type:
    return type("DDPStrategy", (namespace(PYTORCH_LIGHTNING).DDPStrategy, namespace(LIGHTNING).DDPStrategy), {})
