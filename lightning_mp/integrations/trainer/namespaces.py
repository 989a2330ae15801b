"""Lets one strategy class serve `lightning.pytorch` and `pytorch_lightning`.

When a Trainer takes a strategy, the object becomes one of a twin class, which derives from that Trainer's
`DDPStrategy`. So a user's subclass works with both too. Until then the object is no `DDPStrategy`: a library that
finds one among its arguments would take each process for a replica, which it does not for the strategy's name.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from lightning.pytorch.strategies import DDPStrategy, ParallelStrategy

from lightning_mp._compat.imports import when_imported
from lightning_mp._compat.trainer import import_patches
from lightning_mp._compat.trainer.namespaces import LIGHTNING, PYTORCH_LIGHTNING, namespace
from lightning_mp.integrations.trainer import resuming

if TYPE_CHECKING:
    Base = DDPStrategy
else:

    class Base(ParallelStrategy):
        """What a strategy needs of `DDPStrategy` before a Trainer has taken it."""

        num_nodes, num_processes = DDPStrategy.num_nodes, DDPStrategy.num_processes
        root_device, model_to_device = DDPStrategy.root_device, DDPStrategy.model_to_device
        process_group_backend = DDPStrategy.process_group_backend


def register(strategy: Any) -> None:
    """With each namespace, once the program has imported it."""

    def register_with(name: str) -> None:
        names = namespace(name)
        strategy.register_strategies(names.StrategyRegistry)
        names.ParallelStrategy.register(strategy)  # a Trainer checks the class before it hands anything over
        import_patches.prefer_cpu_to_mps(names, strategy.strategy_name)
        import_patches.around_loading(names, resuming.load_file_or_folder)

    register_with(LIGHTNING)
    when_imported(PYTORCH_LIGHTNING, functools.partial(register_with, PYTORCH_LIGHTNING))


def class_for(cls: type, name: str) -> type:
    """The class that a strategy of class `cls` has under a Trainer of this namespace."""
    return _twin(vars(cls).get("twin_of", cls), name)


@contextmanager
def as_ddp_strategy(strategy: Any) -> Iterator[None]:
    """The strategy is a twin while it runs the constructor of `DDPStrategy`."""
    own, strategy.__class__ = type(strategy), class_for(type(strategy), LIGHTNING)
    yield
    strategy.__class__ = own


@functools.cache
def _twin(cls: type, name: str) -> type:
    attributes = {"twin_of": cls, "__module__": cls.__module__, "__reduce_ex__": _reduce_twin}
    return type(cls)(cls.__name__, (cls, DDPStrategy if name == LIGHTNING else _both_bases()), attributes)


@functools.cache
def _both_bases() -> type:
    return type("DDPStrategy", (namespace(PYTORCH_LIGHTNING).DDPStrategy, DDPStrategy), {})


def _reduce_twin(strategy: Any, protocol: int) -> tuple:
    """Pickle cannot find a twin class by its name. The accelerator in the state makes the copy a twin again."""
    return _blank_twin, (strategy.twin_of,), strategy.__getstate__()


def _blank_twin(cls: type) -> Any:
    return object.__new__(cls)
