"""The `lightning-mp` command."""

import logging
import os
import sys
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from lightning_mp.app import arguments, rank, report, workers
from lightning_mp.app.job import Job


def main() -> None:
    sys.argv[1:] = arguments.quoted(sys.argv[1:])
    sys.path.append(os.getcwd())  # for a `_target_` of the user's
    _run_job()


@hydra.main(config_path="pkg://lightning_mp.configs", config_name="config", version_base="1.3")
def _run_job(config: DictConfig) -> None:
    runtime, overrides = HydraConfig.get().runtime, list(HydraConfig.get().overrides.task)
    rank.quieten()
    for name in ("lightning.pytorch", "pytorch_lightning"):  # the ranks will say it
        logging.getLogger(name).setLevel(logging.WARNING)
    for name in ("httpx", "httpx2", "hydra.utils"):  # Hydra would show each request to the hub, and errors twice
        logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        plain: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
        job = Job.read(
            plain, runtime.choices, [*overrides, *arguments.set_in_files(HydraConfig.get())], Path(runtime.output_dir)
        )
        job.check()
        if job.config["action"] == "plan":
            report.run(job, overrides)
        else:
            workers.run(job)
    except Exception as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        sys.exit(f"lightning-mp: {workers.explain(error)}")
