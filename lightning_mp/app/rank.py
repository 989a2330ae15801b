"""What each rank does for `action=fit` and `action=test`."""

import io
import json
import math
import sys
import warnings
from typing import Any

import lightning as L
import torch

from lightning_mp.app import divergence, metrics_file, requeue, results
from lightning_mp.app.folders import FINISHED
from lightning_mp.app.job import Job
from lightning_mp.app.pretrained import PretrainedTask
from lightning_mp.checkpoint import storage

_IGNORED_WARNINGS = (
    "The number of training batches",
    ".*while `Trainer.barebones=True.`",
    "Experiment logs directory",
    ".*The dirpath has changed",
    ".*LeafSpec",
    "fan_in_fan_out is set to False",  # PEFT corrects this by itself.
)


def ignore_warnings() -> None:
    """Hides the warnings about choices that the command has made, which its user cannot change."""
    for message in _IGNORED_WARNINGS:
        warnings.filterwarnings("ignore", message)


def run(job: Job) -> None:
    ignore_warnings()
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model may generate characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    L.seed_everything(job.config["seed"], verbose=False)
    module, data, trainer = job.task.module(), job.task.data(), job.trainer()
    if job.action == "fit":
        metrics = _fit(job, trainer, module, data)
    else:
        metrics = _test(job, trainer, module, data, job.config["ckpt_path"])
    if isinstance(job.task, PretrainedTask):
        job.task.finish(module, metrics, job.folder / "model")
    if trainer.is_global_zero:
        stored = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        results.make_room(job.folder, ["metrics.json"])  # A test may have written one in the meantime.
        storage.write_text(job.folder / "metrics.json", json.dumps(stored, indent=2) + "\n")
        if job.action == "fit":
            (job.folder / FINISHED).touch()
        print(f"The results are in {job.folder}")


def _fit(job: Job, trainer: L.Trainer, module: Any, data: Any) -> dict[str, float]:
    """Trains, saves and tests the module, and returns what goes into metrics.json."""
    metrics = _test_before_tuning(job, job.task, trainer, module, data) if isinstance(job.task, PretrainedTask) else {}
    _call(job, trainer, "fit", module, datamodule=data, ckpt_path=job.config["ckpt_path"])
    if not job.task.is_built_in:  # The user's module may have no test, so its last logged values are results too.
        metrics = {name: float(value) for name, value in trainer.callback_metrics.items() if value.numel() == 1}
    divergence.save_last(trainer, metrics, job.folder / "checkpoints")
    return metrics | _test(job, trainer, module, data) if job.task.can_test(module, data) else metrics


def _test_before_tuning(job: Job, task: PretrainedTask, trainer: Any, module: Any, data: Any) -> dict[str, float]:
    if trainer.strategy._config.is_auto:  # A module that a test has left sharded would keep that mesh in `fit`.
        with torch.random.fork_rng([]):
            trainer, module = job.trainer(), task.module()
    loss = _test(job, trainer, module, data)["test_loss"]
    task.show("before", module, loss)
    return {"test_loss_before": loss}


def _test(job: Job, trainer: L.Trainer, module: Any, data: Any, path: str | None = None) -> dict[str, float]:
    found = _call(job, trainer, "test", module, datamodule=data, ckpt_path=path, verbose=not job.task.is_pretrained)
    metrics = {name: value for each in found for name, value in each.items()}
    divergence.check_test(trainer, metrics)
    return metrics


def _call(job: Job, trainer: L.Trainer, method: str, module: Any, **options: Any) -> Any:
    """Calls `fit` or `test` so that it adds to the folder's metrics.csv and loads no other job's checkpoint."""
    if job.uses_default_logger and trainer.is_global_zero:
        metrics_file.append_to(job.folder / job.log_subfolder, trainer, job.task.namespace.loggers)
    with requeue.saving_in(job.folder, trainer):
        return getattr(trainer, method)(module, weights_only=not job.config["trust_ckpt"], **options)
