"""One job of the command: its checked settings, and the Trainer that they describe."""

import glob
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import lightning as L
import torch
from hydra.utils import instantiate
from lightning.pytorch.utilities.warnings import PossibleUserWarning
from omegaconf import ListConfig

from lightning_mp.app import metrics_file, rates, requeue, results
from lightning_mp.app.arguments import key_of
from lightning_mp.app.divergence import SAVE_EVERY, stop_if_diverged
from lightning_mp.app.next_byte import ByteTask
from lightning_mp.app.origins import drop_defaults
from lightning_mp.app.own import OwnTask, is_own
from lightning_mp.app.peers import Peers
from lightning_mp.app.pretrained import Pretrained, PretrainedTask
from lightning_mp.app.room import check_room
from lightning_mp.app.task import Task, absolute
from lightning_mp.integrations.trainer.strategy import HybridParallelStrategy
from lightning_mp.plan.planner import forced_axes
from lightning_mp.plan.trace import Trace
from lightning_mp.run.config import count, flag, one_of

_OF_VALIDATION = ("val_check_interval", "check_val_every_n_epoch", "limit_val_batches", "num_sanity_val_steps")


def devices_of(trainer: Any, parallelism: str) -> int:
    """The number of ranks on a node."""
    asked = trainer["devices"]
    if isinstance(asked, list | ListConfig):
        return len(asked)
    if str(asked).strip().lower() not in ("auto", "none", "-1"):
        return count("trainer.devices", asked)
    return (trainer["accelerator"] != "cpu" and torch.cuda.device_count()) or (4 if parallelism == "hybrid" else 2)


def _task(config: dict[str, Any], model: str, overrides: Sequence[str]) -> Task:
    if config["model"].get("_target_") == f"{Pretrained.__module__}.{Pretrained.__name__}":
        return PretrainedTask(config)
    if not is_own(config):
        return ByteTask(config)
    drop_defaults(config, model, overrides)
    return OwnTask(config)


def _refuse_idle_keys(config: dict[str, Any], task: Task, overrides: Sequence[str]) -> None:
    """Those that would have no effect. A key that another refers to has one."""
    for key in sorted(config["data"].keys() - {"path", "batch_size"}) if task.is_built_in else ():
        if not any(re.search(rf"\$\{{[^}}]*\b{re.escape(key)}\b", each) for each in overrides):
            raise ValueError(
                f"data.{key} would have no effect. This model's data has a path and a batch_size, and the last tenth "
                "of the text is held out for the test. For other data, give your own model._target_ and data._target_."
            )
    asked = [key for key in _OF_VALIDATION if config["trainer"].get(key)]
    if asked and config["action"] == "fit" and not task.may_validate():
        raise ValueError(
            f"trainer.{asked[0]} would have no effect, since this model is not validated while it trains. Remove it, "
            "or give a module of your own that has a validation_step and a val_dataloader."
        )


@dataclass(frozen=True)
class Job:
    config: dict[str, Any]
    task: Task
    folder: Path
    sets_rate: bool  # also in a run that it resumes
    logs: str = ""  # the subfolder for metrics.csv
    earlier_rows: int = 0  # of metrics.csv, if the job goes on with the run that wrote them

    @classmethod
    def read(cls, config: dict[str, Any], choices: Mapping[str, str], overrides: Sequence[str], folder: Path) -> "Job":
        """Numbers and words as people write them, in their plain form. `choices` are those of Hydra's groups."""
        if not {"action", "trainer", "parallelism"} <= config.keys():
            raise ValueError("Your config lacks the command's own keys. Begin it with `defaults: [config, _self_]`.")
        trainer = config["trainer"]
        config["action"] = one_of("action", config["action"], ("fit", "test", "plan")) or "fit"
        config["seed"], config["ckpt_path"] = count("seed", config["seed"], least=0), absolute(config["ckpt_path"])
        if not isinstance(trainer["devices"], list):
            trainer["devices"] = devices_of(trainer, choices["parallelism"])
        trainer["num_nodes"] = count("trainer.num_nodes", trainer["num_nodes"])
        if trainer["accelerator"] == "auto" and not torch.cuda.device_count():
            trainer["accelerator"] = "cpu"  # Apple's GPU cannot be shared among processes
        config["trust_ckpt"] = flag("trust_ckpt", config.get("trust_ckpt", False))
        task = _task(config, choices.get("model", ""), overrides)
        _refuse_idle_keys(config, task, overrides)
        return cls(config, task, folder, "learning_rate" in map(key_of, overrides) and task.is_built_in)

    @property
    def devices(self) -> int:
        return devices_of(self.config["trainer"], "")

    @property
    def has_own_logger(self) -> bool:
        """The command's, and not one of the user's."""
        return "logger" not in self.config["trainer"]

    def outputs(self) -> list[str]:
        """Glob patterns for what it writes in its folder."""
        if self.config["action"] == "plan":
            paths = [os.path.normpath(self.folder / str(name)) for name in self.config["report"].values() if name]
            return [glob.escape(os.path.relpath(p, self.folder)) for p in paths if Path(p).is_relative_to(self.folder)]
        logs = [self.logs] if self.logs else results.LOGS
        of_training = [*results.CHECKPOINTS, *self.task.outputs] if self.config["action"] == "fit" else []
        return ["metrics.json", *of_training, *(logs if self.has_own_logger else ())]

    def strategy(self) -> HybridParallelStrategy:
        strategy = instantiate(self.config["parallelism"], _convert_="all")
        strategy._auto.global_batch = self.task.global_batch
        return strategy

    def trainer(self) -> L.Trainer:
        """The user's callbacks join the command's own."""
        flags, namespace = instantiate(self.config["trainer"], _convert_="all"), self.task.namespace
        kinds, given = namespace.callbacks, flags.pop("callbacks", None) or []
        callbacks = [*given.values()] if isinstance(given, dict) else [*given] if isinstance(given, list) else [given]
        if self.sets_rate and self.config["ckpt_path"]:
            callbacks.append(kinds.LambdaCallback(**rates.setting(self.config["learning_rate"])))
        if self.task.is_built_in:  # Lightning's advice would be about choices that the command has made
            warnings.filterwarnings("ignore", category=PossibleUserWarning)
        elif self.config["ckpt_path"]:
            callbacks.append(kinds.LambdaCallback(**rates.watching()))
        if self.devices * flags["num_nodes"] == 1:
            callbacks.append(kinds.LambdaCallback(**requeue.waiting()))
        if self.earlier_rows and self.has_own_logger:
            rewind = partial(metrics_file.rewind, self.folder, self.earlier_rows)
            callbacks.append(kinds.LambdaCallback(on_load_checkpoint=rewind))
        if flags.get("enable_checkpointing", True):
            options = {"every_n_train_steps": SAVE_EVERY, "enable_version_counter": False}
            callbacks.append(kinds.ModelCheckpoint(self.folder / "checkpoints", "last", **options))
        if flags["enable_progress_bar"] and not any(isinstance(each, kinds.ProgressBar) for each in callbacks):
            callbacks.append(kinds.TQDMProgressBar(refresh_rate=self.task.steps_a_refresh))
        steps = flags.get("max_steps", -1)
        usual = {
            "strategy": self.strategy(),
            "logger": namespace.loggers.CSVLogger(self.folder, None, self.logs, flush_logs_every_n_steps=1),
            "callbacks": [kinds.LambdaCallback(on_train_batch_end=stop_if_diverged), *callbacks],
            "log_every_n_steps": min(10, steps) if steps > 0 else 10,
            "default_root_dir": self.folder,
            "enable_model_summary": False,
        }
        return namespace.Trainer(**usual | flags)

    def check(self, peers: Peers) -> None:
        """Collective. Raise for whatever can be known to be wrong before any training. What is quick comes first."""
        path, action = self.config["ckpt_path"], self.config["action"]
        if path is None and action == "test" and not self.task.has_weights:
            raise ValueError("action=test needs ckpt_path=<a run's folder>/checkpoints/last.ckpt.")
        if path is not None and "://" not in path and not os.path.exists(path):
            raise FileNotFoundError(
                f"ckpt_path: {path} does not exist. A run keeps checkpoints/last.ckpt in its folder."
            )
        strategy = self.strategy()
        if action != "plan":
            self._check_room(strategy, None)
            strategy = self._check_mesh()
        self.task.prepare(peers)
        if (outline := self.task.outline()) is not None:
            forced_axes(Trace.of(outline), strategy._config.plan)
            if action != "plan":
                self._check_room(strategy, outline)

    def _check_mesh(self) -> HybridParallelStrategy:
        strategy: Any = self.trainer().strategy
        size = self.task.global_batch
        if not strategy._config.is_auto and size is not None and size % strategy.data_parallel_size:
            raise ValueError(
                f"data.batch_size={size} is the global batch, and {strategy.data_parallel_size} replicas do not "
                f"divide it. Use a multiple of {strategy.data_parallel_size}."
            )
        return strategy

    def _check_room(self, strategy: HybridParallelStrategy, outline: Any) -> None:
        if self.config["trainer"]["accelerator"] != "cpu" or "LOCAL_RANK" in os.environ:  # a launcher's are running
            return
        config, nodes = strategy._config, self.config["trainer"]["num_nodes"]
        is_divided = outline is None or config.is_auto or config.shard_weights or config.layerwise
        copies = (1 if is_divided else strategy.data_parallel_size) / nodes
        check_room(self.devices, outline, copies, self.config["action"] == "fit")
