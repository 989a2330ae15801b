"""The command's task for a LightningModule of the user's, by `model._target_`."""

import gc
import inspect
import re
import sys
from contextlib import nullcontext
from types import ModuleType
from typing import Any

import lightning.pytorch
import torch
from hydra.utils import get_object, instantiate
from torch import nn

from lightning_mp._compat.trainer.internals import attach
from lightning_mp.app.peers import Peers
from lightning_mp.app.task import Task
from lightning_mp.run.config import count

_NEWER, _OLDER = "lightning.pytorch", "pytorch_lightning"
_OF_THE_LENGTH = re.compile("(min|max)_(steps|epochs)|max_time|accumulate_grad_batches|limit_train_batches")


def _bases(name: str) -> tuple[type, ...]:
    """That class in both of Lightning's namespaces, as far as the user's code has imported them."""
    return tuple(getattr(sys.modules[each], name) for each in (_NEWER, _OLDER) if each in sys.modules)


def target_of(section: str, config: dict[str, Any]) -> Any:
    name = config[section].get("_target_")
    try:
        return get_object(str(name))
    except (ImportError, ValueError) as error:
        cause = error.__cause__ or str(error).partition("\n")[0]
        raise ImportError(
            f"{section}._target_: cannot import {name} ({cause}). Write it as <module>.<class>, for a module that is "
            "installed or lies in the current folder."
        ) from error


def is_own(config: dict[str, Any]) -> bool:
    """Any other target is a network for the command's own module, and takes a `context`."""
    target = target_of("model", config)
    if isinstance(target, type) and issubclass(target, _bases("LightningModule")):
        return True
    if not callable(target):
        raise TypeError(f"model._target_: {config['model']['_target_']} is no class. Give that of a LightningModule.")
    parameters = inspect.signature(target).parameters.values()
    takes_context = any(each.name == "context" or each.kind is each.VAR_KEYWORD for each in parameters)
    if isinstance(target, type) and not (issubclass(target, nn.Module) and takes_context):
        raise TypeError(f"model._target_: {target.__name__} is no LightningModule. Wrap it in one.")
    if isinstance(target, type):
        return False
    if not takes_context or config["data"].get("_target_") is not None:
        return True
    with torch.device("meta"):  # only what the function returns can tell
        return isinstance(instantiate(config["model"], _convert_="all"), _bases("LightningModule"))


class OwnTask(Task):
    """Its module and its data get their sections' other keys as arguments, and run as under a Trainer of the user's."""

    is_built_in = False

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        data, trainer = config["data"], config["trainer"]
        if (steps := trainer.pop("max_steps", None)) is not None:
            trainer["max_steps"] = count("trainer.max_steps", steps, least=-1)
        if data.get("_target_") is None and (keys := sorted(data.keys() - {"_target_"})):
            raise ValueError(f"data.{keys[0]} is an argument for a LightningDataModule. Name one with data._target_.")

    @property
    def namespace(self) -> ModuleType:
        target = target_of("model", self.config)
        is_older = isinstance(target, type) and not issubclass(target, lightning.pytorch.LightningModule)
        return sys.modules[_OLDER if is_older else _NEWER]

    def _has_data(self) -> bool:
        return self.config["data"].get("_target_") is not None

    def prepare(self, peers: Peers) -> None:
        for section in ("model", "data") if self._has_data() else ("model",):
            arguments = {key: value for key, value in self.config[section].items() if not key.startswith("_")}
            target = target_of(section, self.config)
            try:
                inspect.signature(target).bind(*self.config[section].get("_args_", ()), **arguments)
            except TypeError as error:
                known = ", ".join(inspect.signature(target).parameters) or "none"
                raise TypeError(
                    f"{self.config[section]['_target_']}: {error}. Its arguments are {known}; give them as "
                    f"++{section}.<name>=<value>."
                ) from None
        target = target_of("model", self.config)
        hook = "test_dataloader" if self.config["action"] == "test" else "train_dataloader"
        if isinstance(target, type) and not self._has_data() and not _defines(target, hook):
            raise ValueError(f"{target.__name__} has no {hook}. Name a LightningDataModule with data._target_.")

    def _build(self, section: str, kind: str) -> Any:
        built = instantiate(self.config[section], _convert_="all")
        if not isinstance(built, _bases(kind)):
            raise TypeError(f"{section}._target_ gives a {type(built).__name__}, and not a {kind}.")
        return built

    def module(self) -> Any:
        module = self._build("model", "LightningModule")
        if not isinstance(module, self.namespace.LightningModule):
            raise TypeError(f"For a module of {_OLDER}, model._target_ must be its class, and not a function.")
        return module

    def data(self) -> Any:
        data = self._build("data", "LightningDataModule") if self._has_data() else None
        if data is not None and not isinstance(data, self.namespace.LightningDataModule):
            raise TypeError(f"The module is of {self.namespace.__name__}, so take the data's base class from it too.")
        return data

    def outline(self) -> None:
        return None

    def for_advice(self) -> tuple[Any, Any]:
        """It goes through the hooks that a Trainer would call first, with as little memory as they allow."""
        if (data := self.data()) is not None:
            self._trainer_for(data)
            data.prepare_data()
            data.setup("fit")
        meta, real = torch.device("meta"), nullcontext()
        for for_init in (meta, real):
            try:
                return self._attempt(data, for_init, meta)
            except OSError:  # memory would not bring a missing file
                raise
            except Exception:  # what reads values fails on the meta device, in many ways
                continue
        return self._attempt(data, real, real)

    def _attempt(self, data: Any, for_init: Any, for_hook: Any) -> tuple[Any, Any]:
        """With a new module, since one that has failed may be half built."""
        trainer = self._trainer_for(data)
        gc.collect()  # the one before, which its Trainer has kept
        with for_init:
            module = self.module()
        attach(trainer, module, data)
        module.prepare_data()
        module.setup("fit")
        with for_hook:
            module.configure_model()
        has_loader = data is not None and _defines(type(data), "train_dataloader")
        batch, module.trainer = next(iter((data if has_loader else module).train_dataloader())), None
        return module, batch

    def _trainer_for(self, data: Any) -> Any:
        """One that hooks and loaders may ask for the run's length."""
        length = {key: value for key, value in self.config["trainer"].items() if _OF_THE_LENGTH.fullmatch(key)}
        trainer = self.namespace.Trainer(accelerator="cpu", devices=1, barebones=True, **length)
        if data is not None:
            trainer.datamodule, data.trainer = data, trainer
        return trainer

    def after_fit(self, trainer: Any) -> dict[str, float]:
        """It may have no test."""
        return {name: float(value) for name, value in trainer.callback_metrics.items() if value.numel() == 1}

    def may_validate(self) -> bool:
        """A function may return a module or data of any class."""
        model, *data = (target_of(each, self.config) for each in ("model", "data")[: 1 + self._has_data()])
        has_loader = any(not isinstance(each, type) or _defines(each, "val_dataloader") for each in (model, *data))
        return has_loader and (not isinstance(model, type) or _defines(model, "validation_step"))

    def can_test(self, module: Any, data: Any) -> bool:
        has_loader = any(_defines(type(each), "test_dataloader") for each in (module, data) if each is not None)
        return has_loader and _defines(type(module), "test_step")


def _defines(kind: type, hook: str) -> bool:
    bases = (*_bases("LightningModule"), *_bases("LightningDataModule"))
    return all(getattr(kind, hook, None) is not getattr(base, hook, ...) for base in bases)
