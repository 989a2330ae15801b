"""The `lightning-mp` command."""

import logging
import os
import sys
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from lightning_mp.app import arguments, origins, rank, report, restart, workers
from lightning_mp.app.job import Job
from lightning_mp.app.peers import Peers
from lightning_mp.app.start import OneFolder

_failed: list[str] = []  # the numbers of a sweep's jobs


def main() -> None:
    sys.argv[1:] = arguments.quoted(sys.argv[1:])
    sys.path.append(os.getcwd())  # for a `_target_` of the user's
    _failed.clear()
    _run_job()
    if _failed:
        sys.exit(f"lightning-mp: {len(_failed)} of the sweep's jobs failed: {', '.join(_failed)}.")


@hydra.main(config_path=f"pkg://{origins.PACKAGE}", config_name="config", version_base="1.3")
def _run_job(config: DictConfig) -> None:
    of_hydra = HydraConfig.get()
    runtime = of_hydra.runtime
    overrides: Any = OmegaConf.to_container(of_hydra.overrides.task)  # as they were typed
    rank.quieten()
    for name in ("httpx", "httpx2", "hydra.utils"):  # Hydra would show each request to the hub, and errors twice
        logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        with OneFolder.peers.failing_together(workers.explain):
            job = _checked_job(config, of_hydra, overrides, OneFolder.peers)
        if job is None:
            return
        if job.config["action"] == "plan":
            report.run(job, overrides)
        else:
            workers.run(job, OneFolder.peers)
    except Exception as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        message = f"lightning-mp: {workers.explain(error)}"
        is_sweep_here = of_hydra.mode == RunMode.MULTIRUN and runtime.choices["hydra/launcher"] == "basic"
        if not (is_sweep_here and isinstance(error, workers.JobError)):
            sys.exit(message)
        print(message, file=sys.stderr)  # one rate may diverge and the next be good
        _failed.append(f"#{of_hydra.job.num}")


def _checked_job(config: DictConfig, of_hydra: Any, overrides: list[str], peers: Peers) -> Job | None:
    """Collective. None if the job had finished before a restart."""
    runtime = of_hydra.runtime
    plain: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    whole = Job.read(plain, runtime.choices, origins.users_settings(of_hydra, overrides), Path(runtime.output_dir))
    root = Path(runtime.cwd, of_hydra.sweep.dir) if of_hydra.mode == RunMode.MULTIRUN else whole.folder
    for name in ("lightning.pytorch", "pytorch_lightning"):  # the ranks will say it
        logging.getLogger(name).setLevel(logging.WARNING)
    return restart.begin(whole, root, overrides, _settings(config, of_hydra), peers)


def _settings(config: DictConfig, of_hydra: Any) -> dict[str, str]:
    """The files in which Hydra would store them, by their paths in the job's folder."""
    files = {"config": config, "hydra": {"hydra": of_hydra}, "overrides": of_hydra.overrides.task}
    folder = OneFolder.settings_folder
    return {} if folder is None else {f"{folder}/{name}.yaml": OmegaConf.to_yaml(each) for name, each in files.items()}
