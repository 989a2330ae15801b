"""Shards the copy of the module that Lightning's weight averaging callbacks make before the module is sharded."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import chain
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from lightning_mp._compat.patches import Patches
from lightning_mp._compat.trainer.internals import averaged_copies
from lightning_mp._compat.trainer.namespaces import namespace_of
from lightning_mp.init.materialise import has_meta
from lightning_mp.run.engine import Engine

_postponed: weakref.WeakKeyDictionary[Trainer, list[Callable]] = weakref.WeakKeyDictionary()


def wait_for_values(patches: Patches, trainer: Trainer) -> None:
    """Postpones the `setup` of those callbacks while the module is on the meta device and has nothing to copy."""

    def postponing(lightnings: Callable) -> Callable:
        def setup(callback: Any, trainer: Trainer, pl_module: Any, stage: str) -> None:
            if trainer in _postponed and has_meta(pl_module):
                dtypes = {name: tensor.dtype for name, tensor in _named_tensors(pl_module)}
                later = partial(lightnings, callback, trainer, pl_module, stage)
                _postponed[trainer].append(partial(_with_dtypes, pl_module, dtypes, later))
            else:
                lightnings(callback, trainer, pl_module, stage)

        return setup

    _postponed[trainer] = []
    patches.on_undo(_postponed.pop, trainer, None)
    kinds = namespace_of(trainer).averaging_callbacks
    subclasses = [type(each) for each in trainer.callbacks if isinstance(each, kinds)]  # type: ignore[attr-defined]
    for cls in dict.fromkeys((*kinds, *subclasses)):
        patches.wrap(cls, "setup", postponing)


def _named_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return chain(module.named_parameters(), module.named_buffers())


def _with_dtypes(module: nn.Module, dtypes: Mapping[str, torch.dtype], setup: Callable[[], None]) -> None:
    """Runs `setup` on the dtypes that it would have seen: a precision such as "bf16-true" has converted them since."""
    named = sorted(_named_tensors(module), key=lambda pair: pair[0])
    converted = [(t, t.data, dtypes[name]) for name, t in named if dtypes.get(name, t.dtype) != t.dtype]
    for tensor, data, dtype in converted:
        tensor.data = data.to(dtype)
    try:
        setup()
    finally:
        for tensor, data, _ in converted:
            tensor.data = data


def shard_copies(trainer: Trainer, engine: Engine) -> None:
    """Collective. Runs the postponed `setup` hooks and shards the copies, once the engine has started."""
    with engine.lockstep("setting up weight averaging"):
        for setup in _postponed.pop(trainer, ()):
            setup()
        engine.shard_alike(averaged_copies(trainer))
