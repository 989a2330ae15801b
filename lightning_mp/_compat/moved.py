"""A pickle names the modules of its classes. These are the names that earlier releases wrote."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

_STRATEGY = "lightning_mp.integrations.trainer"
_MOVED = {
    "layers": {},
    "layers.find": {"Layer": "lightning_mp.plan.discovery.Layer"},
    "layers.linear": {
        "ColumnParallelLinear": "lightning_mp.ColumnParallelLinear",
        "RowParallelLinear": "lightning_mp.RowParallelLinear",
    },
    "strategy": {},
    "strategy.choice": {"GridChoice": f"{_STRATEGY}.auto.AutoMesh"},
    "strategy.hybrid": {"HybridParallelStrategy": "lightning_mp.HybridParallelStrategy"},
    "strategy.launch": {"Spawner": "lightning.pytorch.strategies.launchers._MultiProcessingLauncher"},
    "strategy.settings": {"Settings": "lightning_mp.run.config.Config"},
    "strategy.signals": {"EarlyRequeue": f"{_STRATEGY}.signals.EarlyRequeue"},
}


class _OldModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        path = _MOVED[self.__name__.removeprefix("lightning_mp.")].get(name)
        if path is None:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        module, _, attribute = path.rpartition(".")
        return getattr(import_module(module), attribute)


def keep_old_pickles_readable() -> None:
    for name in _MOVED:
        module = sys.modules[f"lightning_mp.{name}"] = _OldModule(f"lightning_mp.{name}")
        module.__path__ = []
