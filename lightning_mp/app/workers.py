"""Starts a job's processes afresh, so that the jobs of a sweep share nothing, and ends them together."""

import os
import signal
import site
import sys
import traceback
from pathlib import Path
from typing import Any

import torch.multiprocessing as mp
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from lightning_mp.app import rank
from lightning_mp.app.job import Job
from lightning_mp.app.peers import AGENT_STORE, Peers
from lightning_mp.comm.health import RankError

_GRACE_SECONDS = 5
_TORCHS = {  # its errors that run over many lines, by some of their words
    "does not match this module. Error(s) in": "it is of another model. Repeat that run's model keys, such as "
    "model.lora_rank.",
    "Weights only load failed": "it is no checkpoint, or holds objects that may run code. If it is one of your own, "
    "set trust_ckpt=true.",
}
_FOLDERS = (sys.prefix, sys.base_prefix, site.getusersitepackages(), Path(__file__).parents[1])
_LIBRARIES = tuple(os.path.join(os.path.realpath(each), "") for each in _FOLDERS)


class JobError(Exception):
    """A job's ranks have failed. Its text is all that the user needs."""


def explain(error: BaseException) -> str:
    """Hydra wraps what a constructor raises. An error from the user's own code says where that was."""
    while type(error).__name__ == "InstantiationException" and error.__cause__ is not None:
        error = error.__cause__
    if known := next((remedy for words, remedy in _TORCHS.items() if words in str(error)), None):
        return f"ckpt_path: {known}"
    text = str(error) if " " in str(error) and not isinstance(error, LookupError) else repr(error)
    frames = [each for each in traceback.extract_tb(error.__traceback__) if _is_users(each.filename)]
    is_theirs = frames and not isinstance(error, RankError)
    return f"{text} ({frames[-1].filename}, line {frames[-1].lineno}, in {frames[-1].name})" if is_theirs else text


def _is_users(path: str) -> bool:
    return os.path.isfile(path) and not os.path.realpath(path).startswith(_LIBRARIES)


def _work(local_rank: int, job: Job, environment: dict[str, str], failures: Any) -> None:
    os.environ.update(environment, LOCAL_RANK=str(local_rank))
    try:
        rank.run(job)
    except Exception as error:
        full = os.environ.get("HYDRA_FULL_ERROR") == "1"
        failures.put((2 * isinstance(error, RankError), (traceback.format_exc() if full else explain(error))[:4000]))
        raise SystemExit(1) from None


def run(job: Job, peers: Peers) -> None:
    if job.trainer().strategy.cluster_environment.creates_processes_externally:  # type: ignore[attr-defined]
        rank.run(job)
        return
    environment = {"MASTER_PORT": os.environ.get("MASTER_PORT") or str(find_free_network_port())}
    if peers.size > 1:  # the first node's command already serves a store at that port
        environment[AGENT_STORE] = "True"
    failures = mp.get_context("spawn").SimpleQueue()
    workers = mp.start_processes(_work, (job, environment, failures), job.devices, join=False)
    assert workers is not None
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        while not workers.join(grace_period=_GRACE_SECONDS):
            pass
    except (mp.ProcessExitedException, mp.ProcessRaisedException) as error:
        # A rank's own error comes first, then a signal, and then what the others have noticed.
        causes = [(1 if getattr(error, "signal_name", None) else 3, f"A rank ended: {error}")]
        while not failures.empty():
            causes.append(failures.get())
        raise JobError(min(causes, key=lambda cause: cause[0])[1]) from None
    except KeyboardInterrupt:
        raise InterruptedError("The run was interrupted.") from None
    finally:
        signal.signal(signal.SIGTERM, before)
        for process in workers.processes:
            process.join(1)
            process.kill()
            process.join()
