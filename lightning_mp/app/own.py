"""The command's task for a LightningModule of the user's, by `model._target_`."""

import gc
import inspect
import re
import sys
from contextlib import AbstractContextManager, nullcontext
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
_LENGTH_KEYS = re.compile("(min|max)_(steps|epochs)|max_time|accumulate_grad_batches|limit_train_batches")


def _bases(name: str) -> tuple[type, ...]:
    """Returns the class `name` from each of Lightning's two namespaces that has been imported."""
    return tuple(getattr(sys.modules[each], name) for each in (_NEWER, _OLDER) if each in sys.modules)


def _target_of(section: str, config: dict[str, Any]) -> Any:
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
    """Returns whether `model._target_` gives a LightningModule, and not a network that takes a `context` of bytes."""
    target = _target_of("model", config)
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
    with torch.device("meta"):  # The target is a function, so only its result can tell.
        return isinstance(instantiate(config["model"], _convert_="all"), _bases("LightningModule"))


class OwnTask(Task):
    """The keys under `model` and `data` are the arguments of their targets. The keys in `defaults` are left out."""

    is_built_in = False

    def __init__(self, config: dict[str, Any], defaults: set[str]) -> None:
        super().__init__(config)
        data, trainer = config["data"], config["trainer"]
        has_own_length = "max_epochs" in trainer or "max_time" in trainer
        for section, _, key in (each.partition(".") for each in defaults):
            if section in ("model", "data") or (key == "max_steps" and has_own_length):
                del config[section][key]
        self._sections = ["model"] if data.get("_target_") is None else ["model", "data"]  # those with a target
        if (steps := trainer.pop("max_steps", None)) is not None:
            trainer["max_steps"] = count("trainer.max_steps", steps, least=-1)
        if "data" not in self._sections and (keys := sorted(data.keys() - {"_target_"})):
            raise ValueError(f"data.{keys[0]} is an argument for a LightningDataModule. Name one with data._target_.")

    @property
    def namespace(self) -> ModuleType:
        target = _target_of("model", self.config)
        is_older = isinstance(target, type) and not issubclass(target, lightning.pytorch.LightningModule)
        return sys.modules[_OLDER if is_older else _NEWER]

    def prepare(self, peers: Peers) -> None:
        for section in self._sections:
            arguments = {key: value for key, value in self.config[section].items() if not key.startswith("_")}
            target = _target_of(section, self.config)
            try:
                inspect.signature(target).bind(*self.config[section].get("_args_", ()), **arguments)
            except TypeError as error:
                known = ", ".join(inspect.signature(target).parameters) or "none"
                raise TypeError(
                    f"{self.config[section]['_target_']}: {error}. Its arguments are {known}; give them as "
                    f"++{section}.<name>=<value>."
                ) from None
        target = _target_of("model", self.config)
        hook = "test_dataloader" if self.config["action"] == "test" else "train_dataloader"
        if isinstance(target, type) and "data" not in self._sections and not _defines(target, hook):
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
        data = self._build("data", "LightningDataModule") if "data" in self._sections else None
        if data is not None and not isinstance(data, self.namespace.LightningDataModule):
            raise TypeError(f"The module is of {self.namespace.__name__}, so take the data's base class from it too.")
        return data

    def module_and_batch(self) -> tuple[Any, Any]:
        """Runs the hooks that a Trainer calls before the first step, on the meta device as far as they allow it."""
        if (data := self.data()) is not None:
            self._trainer_for(data)
            data.prepare_data()
            data.setup("fit")
        meta, real = torch.device("meta"), nullcontext()
        for for_init in (meta, real):
            try:
                return self._attempt(data, for_init, meta)
            except OSError:  # Real tensors would not bring a missing file.
                raise
            except Exception:  # Code that reads a tensor's values fails on the meta device, in many ways.
                continue
        return self._attempt(data, real, real)

    def _attempt(
        self, data: Any, for_init: AbstractContextManager, for_hook: AbstractContextManager
    ) -> tuple[Any, Any]:
        """Builds a new module, since that of a failed attempt may be half built, and reads its first batch."""
        trainer = self._trainer_for(data)
        gc.collect()  # The previous module and its Trainer refer to each other.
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
        """Returns a bare Trainer, which hooks and loaders may ask for the length of the run."""
        length = {key: value for key, value in self.config["trainer"].items() if _LENGTH_KEYS.fullmatch(key)}
        trainer = self.namespace.Trainer(accelerator="cpu", devices=1, barebones=True, **length)
        if data is not None:
            trainer.datamodule, data.trainer = data, trainer
        return trainer

    def may_validate(self) -> bool:
        """Returns False only if the targets' classes rule it out. A function may return an object of any class."""
        model, *data = (_target_of(each, self.config) for each in self._sections)
        has_loader = any(not isinstance(each, type) or _defines(each, "val_dataloader") for each in (model, *data))
        return has_loader and (not isinstance(model, type) or _defines(model, "validation_step"))

    def can_test(self, module: Any, data: Any) -> bool:
        has_loader = any(_defines(type(each), "test_dataloader") for each in (module, data) if each is not None)
        return has_loader and _defines(type(module), "test_step")


def _defines(kind: type, hook: str) -> bool:
    """Returns whether the class overrides that hook of Lightning's."""
    bases = (*_bases("LightningModule"), *_bases("LightningDataModule"))
    return all(getattr(kind, hook, None) is not getattr(base, hook, ...) for base in bases)
