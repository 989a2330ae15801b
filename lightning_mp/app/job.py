"""One job of the command: its checked settings, and the Trainer that they describe."""

import os
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import lightning as L
import torch
from hydra.utils import instantiate
from lightning.pytorch.utilities.warnings import PossibleUserWarning
from omegaconf import DictConfig, ListConfig, OmegaConf

from lightning_mp.app import divergence, metrics_file, origins, rates, requeue
from lightning_mp.app.next_byte import ByteTask
from lightning_mp.app.own import OwnTask, is_own
from lightning_mp.app.peers import Peers
from lightning_mp.app.pretrained import PretrainedTask
from lightning_mp.app.room import check_room
from lightning_mp.app.task import Task, absolute
from lightning_mp.integrations.trainer.strategy import HybridParallelStrategy
from lightning_mp.plan.planner import forced_axes
from lightning_mp.plan.trace import Trace
from lightning_mp.run.config import count, flag, one_of

_VALIDATION_KEYS = ("val_check_interval", "check_val_every_n_epoch", "limit_val_batches", "num_sanity_val_steps")


def action_of(config: DictConfig) -> str:
    if not {"action", "trainer", "parallelism"} <= set(config):
        raise ValueError("Your config lacks the command's own keys. Begin it with `defaults: [config, _self_]`.")
    return one_of("action", config.action, ("fit", "test", "plan")) or "fit"


def devices_of(trainer: DictConfig, parallelism: str | None) -> int:
    """Returns the number of ranks on a node. `parallelism` is the choice of that config group."""
    if isinstance(trainer.devices, list | ListConfig):
        return len(trainer.devices)
    if str(trainer.devices).strip().lower() not in ("auto", "none", "-1"):
        return count("trainer.devices", trainer.devices)
    return (trainer.accelerator != "cpu" and torch.cuda.device_count()) or (4 if parallelism == "hybrid" else 2)


class Job:
    """The constructor resolves the config and parses its values. `check` then does the checks that take time."""

    log_subfolder = ""  # where metrics.csv goes
    earlier_rows = 0  # the rows of metrics.csv that the run which this job resumes has written

    def __init__(self, composed: DictConfig, parallelism: str | None, folder: Path) -> None:
        self.action, self.devices, self.folder = action_of(composed), devices_of(composed.trainer, parallelism), folder
        defaults = origins.fill_in_defaults(composed)
        config: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
        config["action"], config["seed"] = self.action, count("seed", config["seed"], least=0)
        config["ckpt_path"] = absolute(config["ckpt_path"])
        config["trust_ckpt"] = flag("trust_ckpt", config.get("trust_ckpt", False))
        trainer = config["trainer"]
        self.nodes = trainer["num_nodes"] = count("trainer.num_nodes", trainer["num_nodes"])
        if not isinstance(trainer["devices"], list):
            trainer["devices"] = self.devices
        if trainer["accelerator"] == "auto" and not torch.cuda.device_count():
            trainer["accelerator"] = "cpu"  # Processes cannot share Apple's GPU.
        self.config: dict[str, Any] = config
        self.uses_default_logger = "logger" not in trainer
        self._sets_rate = "learning_rate" in config.keys() - defaults
        self.task: Task
        if config["model"].get("_target_") == "lightning_mp.app.pretrained.Pretrained":
            self.task = PretrainedTask(config)
        else:
            self.task = OwnTask(config, defaults) if is_own(config) else ByteTask(config)
        self._reject_unused_keys(composed)

    def _reject_unused_keys(self, composed: DictConfig) -> None:
        """Raises for a key that would have no effect. A key that an interpolation refers to has one."""
        if self.task.is_built_in:
            for key in sorted(self.config["data"].keys() - {"path", "batch_size"}):
                if not origins.is_referenced(key, composed):
                    raise ValueError(
                        f"data.{key} would have no effect. This model's data has a path and a batch_size, and the last "
                        "tenth of the text is held out for the test. For other data, give your own model._target_ and "
                        "data._target_."
                    )
        elif self._sets_rate and not origins.is_referenced("learning_rate", composed):
            raise ValueError("learning_rate is for the built-in models. Give your module's as ++model.<name>=<value>.")
        asked = [key for key in _VALIDATION_KEYS if self.config["trainer"].get(key)]
        if asked and self.action == "fit" and not self.task.may_validate():
            raise ValueError(
                f"trainer.{asked[0]} would have no effect, since this model is not validated while it trains. Remove "
                "it, or give a module of your own that has a validation_step and a val_dataloader."
            )

    def check(self, peers: Peers) -> None:
        """Raises for whatever can be known to be wrong before training, the quick checks first. All peers call this."""
        path = self.config["ckpt_path"]
        if path is None and self.action == "test" and not self.task.is_pretrained:
            raise ValueError("action=test needs ckpt_path=<a run's folder>/checkpoints/last.ckpt.")
        if path is not None and "://" not in path and not os.path.exists(path):
            raise FileNotFoundError(f"ckpt_path: {path} does not exist. A run's folder has checkpoints/last.ckpt.")
        self._check_room(0)
        strategy: Any = self.strategy() if self.action == "plan" else self.trainer().strategy
        settings, batch = strategy._config, self.task.global_batch
        replicas = 1 if self.action == "plan" or settings.is_auto else strategy.data_parallel_size
        if batch is not None and batch % replicas:
            raise ValueError(
                f"data.batch_size={batch} is the global batch, and {replicas} replicas do not divide it. Use a "
                f"multiple of {replicas}."
            )
        self.task.prepare(peers)
        if (module := self.task.meta_module()) is not None:
            forced_axes(Trace.of(module), settings.plan)  # This raises for a plan that names no layer.
            # A trained weight comes with a gradient and Adam's two moments.
            size = sum(p.nbytes * (4 if self.action == "fit" and p.requires_grad else 1) for p in module.parameters())
            has_one_copy = settings.shard_weights or replicas == 1
            copies = 1 if has_one_copy else self.devices * self.nodes // strategy.model_parallel_size
            self._check_room(size * copies / self.nodes)

    def _check_room(self, model_bytes: float) -> None:
        has_started = "LOCAL_RANK" in os.environ  # A launcher's ranks are already running.
        if self.action != "plan" and self.config["trainer"]["accelerator"] == "cpu" and not has_started:
            check_room(self.devices, model_bytes)

    def strategy(self) -> HybridParallelStrategy:
        strategy = instantiate(self.config["parallelism"], _convert_="all")
        strategy._auto.global_batch = self.task.global_batch
        return strategy

    def trainer(self) -> L.Trainer:
        """Builds the Trainer. The user's callbacks join the command's, and the user's other arguments replace them."""
        if self.task.is_built_in:  # Lightning's advice would be about choices that the command has made.
            warnings.filterwarnings("ignore", category=PossibleUserWarning)
        flags, namespace = instantiate(self.config["trainer"], _convert_="all"), self.task.namespace
        kinds, given = namespace.callbacks, flags.pop("callbacks", None) or []
        callbacks = [kinds.LambdaCallback(on_train_batch_end=divergence.check_step)]
        callbacks += given.values() if isinstance(given, dict) else given if isinstance(given, list) else [given]
        callbacks += [kinds.LambdaCallback(**hooks) for hooks in self._hooks_for_resuming()]
        if flags.get("enable_checkpointing", True):
            options = {"every_n_train_steps": divergence.SAVE_EVERY, "enable_version_counter": False}
            callbacks.append(kinds.ModelCheckpoint(self.folder / "checkpoints", "last", **options))
        if flags["enable_progress_bar"] and not any(isinstance(each, kinds.ProgressBar) for each in callbacks):
            callbacks.append(kinds.TQDMProgressBar(refresh_rate=1 if self.task.is_pretrained else 10))
        steps = flags.get("max_steps", -1)
        defaults = {
            "strategy": self.strategy(),
            "logger": namespace.loggers.CSVLogger(self.folder, None, self.log_subfolder, flush_logs_every_n_steps=1),
            "callbacks": callbacks,
            "log_every_n_steps": min(10, steps) if steps > 0 else 10,
            "default_root_dir": self.folder,
            "enable_model_summary": False,
        }
        return namespace.Trainer(**defaults | flags)

    def _hooks_for_resuming(self) -> list[dict[str, Callable]]:
        """Returns the hooks of each callback that helps this run to resume, or to be resumed."""
        found: list[dict[str, Callable]] = []
        if self.config["ckpt_path"] and not self.task.is_built_in:
            found.append(rates.warning_hooks())
        elif self.config["ckpt_path"] and self._sets_rate:
            found.append({"on_train_start": partial(rates.override, self.config["learning_rate"])})
        if self.devices * self.nodes == 1:
            found.append(requeue.deferring_hooks())
        if self.earlier_rows and self.uses_default_logger:
            found.append({"on_load_checkpoint": partial(metrics_file.rewind, self.folder, self.earlier_rows)})
        return found
