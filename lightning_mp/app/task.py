"""What the command needs to know of a kind of model and its data."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import lightning.pytorch
import torch

from lightning_mp.app.peers import Peers
from lightning_mp.run.config import count


class Task(ABC):
    """Making one is quick, and `prepare` runs before the ranks start. They get a pickle of it."""

    global_batch: int | None = None  # if its loader divides a fixed batch among the replicas
    has_weights = False  # before any training
    is_built_in = True  # its module and loaders are the command's, and take the key `learning_rate`
    prints_results = False  # in place of Lightning's table
    steps_a_refresh = 10  # of the progress bar
    outputs: tuple[str, ...] = ()  # what `finish` writes in the run's folder after `fit`

    def __init__(self, config: dict[str, Any]) -> None:
        self.config = config

    @property
    def namespace(self) -> ModuleType:
        """That of the Trainer which takes its module."""
        return lightning.pytorch

    @abstractmethod
    def prepare(self, peers: Peers) -> None:
        """Collective. Find, fetch and check what the ranks will read."""

    @abstractmethod
    def module(self) -> Any: ...

    @abstractmethod
    def data(self) -> Any:
        """A LightningDataModule, or None if the module has its own loaders."""

    @abstractmethod
    def for_advice(self) -> tuple[Any, Any]:
        """A module and a batch, for `action=plan`."""

    def outline(self) -> Any:
        """The module without memory, or None if that is not known to be quick and harmless."""
        with torch.device("meta"):
            return self.module()

    def may_validate(self) -> bool:
        """False if `fit` is known to run no validation."""
        return False

    def can_test(self, module: Any, data: Any) -> bool:
        return True

    def before_fit(self, test: Callable[[], tuple[Any, dict[str, float]]]) -> dict[str, float]:
        """Metrics of the untrained model. `test` gives a module that it has tested, and the metrics."""
        return {}

    def after_fit(self, trainer: Any) -> dict[str, float]:
        """Metrics of the training itself."""
        return {}

    def finish(self, module: Any, metrics: dict[str, float], folder: Path) -> None:  # noqa: B027
        """On all ranks, after the last test."""


def read_text_settings(config: dict[str, Any]) -> int:
    """For a task that has the command's own loader. Returns the global batch."""
    data, trainer = config["data"], config["trainer"]
    if data.pop("_target_", None) is not None:
        raise ValueError("data._target_ needs a LightningModule of your own as model._target_. Use data.path here.")
    if "max_epochs" in trainer and "limit_train_batches" not in trainer:
        raise ValueError("This model draws its samples at random, and has no epochs. Use trainer.max_steps.")
    data["path"], data["batch_size"] = absolute(data["path"]), count("data.batch_size", data["batch_size"])
    trainer["max_steps"] = count("trainer.max_steps", trainer["max_steps"])
    trainer.setdefault("use_distributed_sampler", False)
    return data["batch_size"]


def absolute(path: Any) -> str | None:
    if path is None or path == "":
        return None
    return str(path) if "://" in str(path) else str(Path(str(path)).expanduser().absolute())
