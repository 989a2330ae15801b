"""The `lightning-mp` command."""

import logging
import os
import sys
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import InstantiationException
from lightning.fabric.utilities.exceptions import MisconfigurationException
from omegaconf import DictConfig, OmegaConf

from lightning_mp.app import report, workers
from lightning_mp.app.job import Job, quieten

_BAD_INPUT = (ValueError, TypeError, OSError, ImportError, InstantiationException, MisconfigurationException)


@hydra.main(config_path="pkg://lightning_mp.configs", config_name="config", version_base="1.3")
def main(config: DictConfig) -> None:
    runtime = HydraConfig.get().runtime
    plain: Any = OmegaConf.to_container(config, resolve=True)
    quieten()
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)  # the ranks will say it
    try:
        job = Job.read(plain, runtime.choices["parallelism"], Path(runtime.output_dir))
        job.check()
        if job.config["action"] == "plan":
            report.run(job)
        else:
            workers.run(job)
    except (*_BAD_INPUT, workers.JobError) as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        sys.exit(f"lightning-mp: {workers.explain(error)}")
