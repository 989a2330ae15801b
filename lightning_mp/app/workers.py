"""Starts a job's processes afresh, so that the jobs of a sweep share nothing, and ends them together."""

import os
import signal
import traceback
from typing import Any

import torch.multiprocessing as mp
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from lightning_mp.app.job import Job
from lightning_mp.comm.health import RankError

_GRACE_SECONDS = 5


class JobError(Exception):
    """Its text is all that the user needs."""


def explain(error: BaseException) -> str:
    """Hydra wraps what a constructor raises."""
    while type(error).__name__ == "InstantiationException" and error.__cause__ is not None:
        error = error.__cause__
    return str(error)


def _work(rank: int, job: Job, port: str, failures: Any) -> None:
    os.environ.update(LOCAL_RANK=str(rank), MASTER_PORT=port)
    try:
        job.run()
    except Exception as error:
        full = os.environ.get("HYDRA_FULL_ERROR") == "1"
        failures.put((isinstance(error, RankError), (traceback.format_exc() if full else explain(error))[:4000]))
        raise SystemExit(1) from None


def run(job: Job) -> None:
    if job.trainer().strategy.cluster_environment.creates_processes_externally:  # type: ignore[attr-defined]
        job.run()
        return
    port, failures = (
        os.environ.get("MASTER_PORT") or str(find_free_network_port()),
        mp.get_context("spawn").SimpleQueue(),
    )
    workers = mp.start_processes(_work, (job, port, failures), job.devices, join=False)
    assert workers is not None
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        while not workers.join(grace_period=_GRACE_SECONDS):
            pass
    except (mp.ProcessExitedException, mp.ProcessRaisedException) as error:
        causes = [(True, f"A rank ended: {error}")]
        while not failures.empty():
            causes.append(failures.get())
        raise JobError(min(causes, key=lambda cause: cause[0])[1]) from None
    except KeyboardInterrupt:
        raise JobError("Interrupted.") from None
    finally:
        signal.signal(signal.SIGTERM, before)
        for process in workers.processes:
            process.join(1)
            process.kill()
            process.join()
