"""The interface between a job and the kind of model and data that it trains."""

from abc import ABC, abstractmethod
from pathlib import Path
from types import ModuleType
from typing import Any

import lightning.pytorch
from torch import nn

from lightning_mp.app.peers import Peers


class Task(ABC):
    """The constructor only reads the config. `prepare` runs before the ranks start, and they get a pickled copy."""

    is_built_in = True  # The module and its loaders are the command's, and they take the key `learning_rate`.
    is_pretrained = False
    global_batch: int | None = None  # This is set if the loader divides a fixed batch among the replicas.

    def __init__(self, config: dict[str, Any]) -> None:
        self.config = config

    @property
    def namespace(self) -> ModuleType:
        """Returns `lightning.pytorch` or `pytorch_lightning`, whichever has the Trainer that accepts the module."""
        return lightning.pytorch

    @abstractmethod
    def prepare(self, peers: Peers) -> None:
        """Finds, downloads and checks what the ranks will read. All peers call this."""

    @abstractmethod
    def module(self) -> Any:
        """Builds the LightningModule."""

    @abstractmethod
    def data(self) -> Any:
        """Builds the LightningDataModule, or returns None if the module has its own loaders."""

    @abstractmethod
    def module_and_batch(self) -> tuple[Any, Any]:
        """Returns what `action=plan` passes to `advise`."""

    def meta_module(self) -> nn.Module | None:
        """Builds the module on the meta device, or returns None if that may be slow or have side effects."""
        return None

    def may_validate(self) -> bool:
        """Returns False if `fit` is known to run no validation."""
        return False

    def can_test(self, module: Any, data: Any) -> bool:
        return True


def absolute(path: Any) -> str | None:
    """Returns a path from the config as an absolute one. A URL stays as it is."""
    if path is None or path == "":
        return None
    return str(path) if "://" in str(path) else str(Path(str(path)).expanduser().absolute())
