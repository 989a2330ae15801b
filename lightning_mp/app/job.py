"""One job of the command: its checked settings, and what each of its processes does."""

import json
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning as L
import torch
from hydra.utils import instantiate
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities.warnings import PossibleUserWarning

from lightning_mp.app.next_byte import NextByte
from lightning_mp.app.text import Text
from lightning_mp.engine.config import count, number, one_of
from lightning_mp.integrations.trainer.strategy import HybridParallelStrategy
from lightning_mp.planning.planner import forced_axes
from lightning_mp.planning.trace import Trace

_SAVE_EVERY = 500  # steps


def _devices(trainer: dict[str, Any], parallelism: str) -> int | list[int]:
    asked = trainer["devices"]
    if isinstance(asked, list):
        return asked
    if str(asked).strip().lower() not in ("auto", "none", "-1"):
        return count("trainer.devices", asked)
    return (trainer["accelerator"] != "cpu" and torch.cuda.device_count()) or (4 if parallelism == "hybrid" else 2)


@dataclass(frozen=True)
class Job:
    config: dict[str, Any]
    folder: Path

    @classmethod
    def read(cls, config: dict[str, Any], parallelism: str, folder: Path) -> "Job":
        """Numbers and words as people write them, in their plain form."""
        trainer, data, model = config["trainer"], config["data"], config["model"]
        config["action"] = one_of("action", config["action"], ("fit", "test", "plan")) or "fit"
        config["seed"] = count("seed", config["seed"], least=0)
        config["learning_rate"] = number("learning_rate", config["learning_rate"])
        data["batch_size"] = count("data.batch_size", data["batch_size"])
        trainer["devices"] = _devices(trainer, parallelism)
        if trainer["accelerator"] == "auto" and not torch.cuda.device_count():
            trainer["accelerator"] = "cpu"  # Apple's GPU cannot be shared among processes
        trainer |= {name: count(f"trainer.{name}", trainer[name]) for name in ("num_nodes", "max_steps")}
        if str(model["_target_"]).startswith("lightning_mp."):
            model |= {name: count(f"model.{name}", size) for name, size in model.items() if name != "_target_"}
        for section, key in ((config, "ckpt_path"), (data, "path")):
            path = section[key] if section[key] is None else str(section[key])
            section[key] = path and (path if "://" in path else os.path.abspath(os.path.expanduser(path)))
        return cls(config, folder)

    @property
    def devices(self) -> int:
        asked = self.config["trainer"]["devices"]
        return len(asked) if isinstance(asked, list) else asked

    def module(self) -> NextByte:
        return NextByte(instantiate(self.config["model"]), self.config["learning_rate"])

    def text(self) -> Text:
        data = self.config["data"]
        return Text(data["path"], self.config["model"]["context"], data["batch_size"], self.config["seed"])

    def strategy(self) -> HybridParallelStrategy:
        strategy = instantiate(self.config["parallelism"], _convert_="all")
        strategy._auto.global_batch = self.config["data"]["batch_size"]
        return strategy

    def trainer(self) -> L.Trainer:
        flags = self.config["trainer"]
        saver = ModelCheckpoint(
            self.folder / "checkpoints", "last", every_n_train_steps=_SAVE_EVERY, enable_version_counter=False
        )
        bars = [TQDMProgressBar(refresh_rate=10)] if flags["enable_progress_bar"] else []
        usual = {
            "strategy": self.strategy(),
            "logger": CSVLogger(self.folder, name=None, version=""),
            "callbacks": [saver, *bars],
            "log_every_n_steps": min(10, flags["max_steps"]),
            "default_root_dir": self.folder,
            "use_distributed_sampler": False,
            "enable_model_summary": False,
        }
        return L.Trainer(**usual | flags)

    def check(self) -> None:
        """Raise for whatever can be known to be wrong before any process starts."""
        path, size = self.config["ckpt_path"], self.config["data"]["batch_size"]
        if path is None and self.config["action"] == "test":
            raise ValueError("action=test needs ckpt_path=<a run's folder>/checkpoints/last.ckpt.")
        if path is not None and "://" not in path and not os.path.exists(path):
            raise FileNotFoundError(
                f"ckpt_path: {path} does not exist. A run keeps checkpoints/last.ckpt in its folder."
            )
        self.text()
        with torch.device("meta"):
            forced_axes(Trace.of(self.module()), self.strategy()._config.plan)
        if self.config["action"] == "plan":
            return
        strategy: Any = self.trainer().strategy
        if not strategy._config.is_auto and size % strategy.data_parallel_size:
            raise ValueError(
                f"data.batch_size={size} is the global batch, and {strategy.data_parallel_size} replicas do not "
                f"divide it. Use a multiple of {strategy.data_parallel_size}."
            )

    def run(self) -> None:
        """One rank's work."""
        quieten()
        L.seed_everything(self.config["seed"], verbose=False)
        module, text, trainer, path = self.module(), self.text(), self.trainer(), self.config["ckpt_path"]
        if self.config["action"] == "fit":
            trainer.fit(module, text, ckpt_path=path, weights_only=True)
            trainer.save_checkpoint(self.folder / "checkpoints" / "last.ckpt", weights_only=False)
            path = None
        metrics = trainer.test(module, text, ckpt_path=path, weights_only=True)[0]
        if trainer.is_global_zero:
            (self.folder / "metrics.json").write_text(json.dumps(metrics, indent=2) + "\n")
            print(f"The results are in {self.folder}")


def quieten() -> None:
    """Lightning's advice on loaders and folders is about choices that the command has made, not its user."""
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", "Experiment logs directory")
    warnings.filterwarnings("ignore", ".*The dirpath has changed")
    warnings.filterwarnings("ignore", ".*LeafSpec")
