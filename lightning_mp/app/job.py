"""One job of the command: its checked settings, and what each of its processes does."""

import io
import json
import math
import os
import sys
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

from lightning_mp.app.arguments import drop_defaults, key_of
from lightning_mp.app.next_byte import ByteTask
from lightning_mp.app.own import OwnTask, is_own
from lightning_mp.app.pretrained import Pretrained, PretrainedTask
from lightning_mp.app.room import check_room
from lightning_mp.app.task import Task, absolute
from lightning_mp.engine.config import count, flag, one_of
from lightning_mp.integrations.trainer.strategy import HybridParallelStrategy
from lightning_mp.planning.planner import forced_axes
from lightning_mp.planning.trace import Trace

_SAVE_EVERY = 500  # steps
_DIVERGED = "Lower the learning rate, or clip with ++trainer.gradient_clip_val=1."


def _devices(trainer: dict[str, Any], parallelism: str) -> int | list[int]:
    asked = trainer["devices"]
    if isinstance(asked, list):
        return asked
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


@dataclass(frozen=True)
class Job:
    config: dict[str, Any]
    task: Task
    folder: Path
    sets_rate: bool  # also in a run that it resumes

    @classmethod
    def read(cls, config: dict[str, Any], choices: Mapping[str, str], overrides: Sequence[str], folder: Path) -> "Job":
        """Numbers and words as people write them, in their plain form. `choices` are those of Hydra's groups."""
        trainer = config["trainer"]
        config["action"] = one_of("action", config["action"], ("fit", "test", "plan")) or "fit"
        config["seed"], config["ckpt_path"] = count("seed", config["seed"], least=0), absolute(config["ckpt_path"])
        trainer["devices"] = _devices(trainer, choices["parallelism"])
        trainer["num_nodes"] = count("trainer.num_nodes", trainer["num_nodes"])
        if trainer["accelerator"] == "auto" and not torch.cuda.device_count():
            trainer["accelerator"] = "cpu"  # Apple's GPU cannot be shared among processes
        config["trust_ckpt"] = flag("trust_ckpt", config.get("trust_ckpt", False))
        task = _task(config, choices.get("model", ""), overrides)
        return cls(config, task, folder, "learning_rate" in map(key_of, overrides) and not isinstance(task, OwnTask))

    @property
    def devices(self) -> int:
        asked = self.config["trainer"]["devices"]
        return len(asked) if isinstance(asked, list) else asked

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
            callbacks.append(kinds.LambdaCallback(on_train_start=partial(_set_rate, self.config["learning_rate"])))
        warnings.filterwarnings("ignore", category=namespace.utilities.warnings.PossibleUserWarning)
        if flags.get("enable_checkpointing", True):
            options = {"every_n_train_steps": _SAVE_EVERY, "enable_version_counter": False}
            callbacks.append(kinds.ModelCheckpoint(self.folder / "checkpoints", "last", **options))
        if flags["enable_progress_bar"] and not any(isinstance(each, kinds.ProgressBar) for each in callbacks):
            callbacks.append(kinds.TQDMProgressBar(refresh_rate=1 if self.task.has_weights else 10))
        steps = flags.get("max_steps", -1)
        usual = {
            "strategy": self.strategy(),
            "logger": namespace.loggers.CSVLogger(self.folder, name=None, version=""),
            "callbacks": [kinds.LambdaCallback(on_train_batch_end=_stop_if_diverged), *callbacks],
            "log_every_n_steps": min(10, steps) if steps > 0 else 10,
            "default_root_dir": self.folder,
            "enable_model_summary": False,
        }
        return namespace.Trainer(**usual | flags)

    def check(self) -> None:
        """Raise for whatever can be known to be wrong before any process starts. What is quick comes first."""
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
        self.task.prepare()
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

    def run(self) -> None:
        """One rank's work."""
        quieten()
        if isinstance(sys.stdout, io.TextIOWrapper):  # a model may write what the terminal's encoding lacks
            sys.stdout.reconfigure(errors="backslashreplace")
        L.seed_everything(self.config["seed"], verbose=False)
        task, path = self.task, self.config["ckpt_path"]
        module, data, trainer, metrics = task.module(), task.data(), self.trainer(), dict[str, float]()
        if self.config["action"] == "fit":
            metrics = task.before_fit(lambda: self._test_untrained(trainer, module, data))
            trainer.fit(module, datamodule=data, ckpt_path=path, weights_only=not self.config["trust_ckpt"])
            path = None
            if isinstance(task, OwnTask):  # which may have no test
                logged = trainer.callback_metrics.items()
                metrics |= _checked({name: float(value) for name, value in logged if value.numel() == 1})
            trainer.save_checkpoint(self.folder / "checkpoints" / "last.ckpt", weights_only=False)
        if self.config["action"] == "test" or task.can_test(module, data):
            metrics |= self._test(trainer, module, data, path)
        task.finish(module, metrics, self.folder)
        if trainer.is_global_zero:
            (self.folder / "metrics.json").write_text(json.dumps(metrics, indent=2) + "\n")
            print(f"The results are in {self.folder}")

    def _test_untrained(self, trainer: Any, module: Any, data: Any) -> tuple[Any, dict[str, float]]:
        if trainer.strategy._config.is_auto:  # a module that a test has left sharded would keep its mesh in `fit`
            with torch.random.fork_rng([]):
                trainer, module = self.trainer(), self.task.module()
        return module, self._test(trainer, module, data, None)

    def _test(self, trainer: Any, module: Any, data: Any, path: str | None) -> dict[str, float]:
        verbose = not self.task.has_weights  # such a task reports in its own way
        weights_only = not self.config["trust_ckpt"]
        results = trainer.test(module, datamodule=data, ckpt_path=path, weights_only=weights_only, verbose=verbose)
        return _checked({name: value for each in results for name, value in each.items()})


def _checked(metrics: dict[str, float]) -> dict[str, float]:
    for name, value in metrics.items():
        if "loss" in name and not math.isfinite(value):
            raise FloatingPointError(f"{name} is {value}, so the model is of no use. {_DIVERGED}")
    return metrics


def _set_rate(rate: float, trainer: Any, _: Any) -> None:
    """In place of the checkpoint's, at the same point of a warm-up."""
    for group in trainer.optimizers[0].param_groups:
        group["lr"] *= rate / group.get("initial_lr", group["lr"])
        if "initial_lr" in group:
            group["initial_lr"] = rate


def _stop_if_diverged(trainer: Any, _: Any, outputs: Any, *__: Any) -> None:
    """It runs before a checkpoint is saved. A gradient scaler skips such steps, and they pass."""
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
    has_scaler = getattr(trainer.precision_plugin, "scaler", None) is not None
    if isinstance(loss, torch.Tensor) and not has_scaler and not loss.isfinite().all():
        raise FloatingPointError(f"The loss became {loss.sum().item()} in step {trainer.global_step}. {_DIVERGED}")


def quieten() -> None:
    """Lightning's advice on loaders and folders is about choices that the command has made, not its user."""
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", "Experiment logs directory")
    warnings.filterwarnings("ignore", ".*The dirpath has changed")
    warnings.filterwarnings("ignore", ".*LeafSpec")
    warnings.filterwarnings("ignore", "fan_in_fan_out is set to False")  # peft corrects it by itself
