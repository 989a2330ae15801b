"""What each process of a job does: `action=fit` and `action=test`."""

import io
import json
import math
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import lightning as L
import torch

from lightning_mp.app import metrics_file, results
from lightning_mp.app.divergence import checked, save_last
from lightning_mp.app.job import Job
from lightning_mp.app.restart import FINISHED, only_own_checkpoints
from lightning_mp.checkpoint import storage


def run(job: Job) -> None:
    quieten()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may write what the terminal's encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    L.seed_everything(job.config["seed"], verbose=False)
    module, data, trainer = job.task.module(), job.task.data(), job.trainer()
    if job.config["action"] == "fit":
        metrics = _fit(job, trainer, module, data)
    else:
        metrics = _test(job, trainer, module, data, job.config["ckpt_path"])
    job.task.finish(module, metrics, job.folder)
    if trainer.is_global_zero:
        stored = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        results.make_room(job.folder, ["metrics.json"])  # a test may have written one in the meantime
        storage.write_text(job.folder / "metrics.json", json.dumps(stored, indent=2) + "\n")
        if job.config["action"] == "fit":
            (job.folder / FINISHED).touch()
        print(f"The results are in {job.folder}")


def _fit(job: Job, trainer: Any, module: Any, data: Any) -> dict[str, float]:
    metrics = job.task.before_fit(lambda: _test_untrained(job, trainer, module, data))
    options = {"ckpt_path": job.config["ckpt_path"], "weights_only": not job.config["trust_ckpt"]}
    with _in_the_folder(job, trainer):
        trainer.fit(module, datamodule=data, **options)
    logged = job.task.after_fit(trainer)
    save_last(trainer, logged, job.folder / "checkpoints")
    metrics |= logged
    return metrics | _test(job, trainer, module, data) if job.task.can_test(module, data) else metrics


def _test_untrained(job: Job, trainer: Any, module: Any, data: Any) -> tuple[Any, dict[str, float]]:
    if trainer.strategy._config.is_auto:  # a module that a test has left sharded would keep its mesh in `fit`
        with torch.random.fork_rng([]):
            trainer, module = job.trainer(), job.task.module()
    return module, _test(job, trainer, module, data)


def _test(job: Job, trainer: Any, module: Any, data: Any, path: str | None = None) -> dict[str, float]:
    options = {"weights_only": not job.config["trust_ckpt"], "verbose": not job.task.prints_results}
    with _in_the_folder(job, trainer):
        found = trainer.test(module, datamodule=data, ckpt_path=path, **options)
    return checked(trainer, {name: value for each in found for name, value in each.items()})


@contextmanager
def _in_the_folder(job: Job, trainer: Any) -> Iterator[None]:
    """Around a Trainer call."""
    if job.has_own_logger and trainer.is_global_zero:
        metrics_file.append_to(job.folder / job.logs, trainer, job.task.namespace.loggers)
    with only_own_checkpoints(trainer, job.folder):
        yield


def quieten() -> None:
    """These are about choices that the command has made, not its user."""
    warnings.filterwarnings("ignore", "The number of training batches")
    warnings.filterwarnings("ignore", ".*while `Trainer.barebones=True.`")
    warnings.filterwarnings("ignore", "Experiment logs directory")
    warnings.filterwarnings("ignore", ".*The dirpath has changed")
    warnings.filterwarnings("ignore", ".*LeafSpec")
    warnings.filterwarnings("ignore", "fan_in_fan_out is set to False")  # peft corrects it by itself
