"""The entry point. Hydra composes the config, `start` picks the folder, and `_run_job` checks and runs each job."""

import logging
import os
import sys
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from lightning_mp.app import arguments, rank, report, restart, workers
from lightning_mp.app.errors import explain
from lightning_mp.app.job import Job
from lightning_mp.app.start import OneFolder

_failed_jobs: list[str] = []  # of a sweep


def main() -> None:
    sys.argv[1:] = arguments.quoted(sys.argv[1:])
    sys.path.append(os.getcwd())  # A `_target_` may name a module in the current folder.
    _failed_jobs.clear()
    _run_job()
    if _failed_jobs:
        sys.exit(f"lightning-mp: {len(_failed_jobs)} of the sweep's jobs failed: {', '.join(_failed_jobs)}.")


@hydra.main(config_path="pkg://lightning_mp.configs", config_name="config", version_base="1.3")
def _run_job(config: DictConfig) -> None:
    hydra_config, peers = HydraConfig.get(), OneFolder.peers
    runtime, is_sweep = hydra_config.runtime, hydra_config.mode == RunMode.MULTIRUN
    overrides: Any = OmegaConf.to_container(hydra_config.overrides.task)  # as they were typed
    _quieten()
    try:
        with peers.failing_on_all():
            job = Job(config, runtime.choices.get("parallelism"), Path(runtime.output_dir))
            root = Path(runtime.cwd, hydra_config.sweep.dir) if is_sweep else job.folder
            has_work = restart.begin(job, root, overrides, OneFolder.settings_files(config), peers)
        if job.action == "plan":
            report.run(job, overrides)
        elif has_work:
            workers.run(job, peers)
    except Exception as error:
        message = f"lightning-mp: {explain(error)}"
        if not (is_sweep and runtime.choices["hydra/launcher"] == "basic" and isinstance(error, workers.JobError)):
            sys.exit(message)
        print(message, file=sys.stderr)  # The sweep goes on: one learning rate may diverge and the next be good.
        _failed_jobs.append(f"#{hydra_config.job.num}")


def _quieten() -> None:
    rank.ignore_warnings()
    for name in ("httpx", "httpx2", "hydra.utils"):  # Hydra would log each request to the hub, and errors twice.
        logging.getLogger(name).setLevel(logging.CRITICAL)
    for name in ("lightning.pytorch", "pytorch_lightning"):  # Each Trainer that is built for a check would log.
        logging.getLogger(name).setLevel(logging.WARNING)
