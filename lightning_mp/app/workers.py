"""Runs a job's ranks on this node. Each job gets new processes, so that the jobs of a sweep share nothing."""

import os
import signal
from multiprocessing.queues import SimpleQueue

import torch.multiprocessing as mp
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from lightning_mp.app import rank
from lightning_mp.app.errors import explain
from lightning_mp.app.job import Job
from lightning_mp.app.peers import AGENT_STORE, Peers
from lightning_mp.comm.health import RankError

_GRACE_SECONDS = 5
_OWN_ERROR, _SIGNAL, _OTHER_RANK_FAILED, _EXIT_STATUS = range(4)  # Of the ranks' failures, the lowest kind is shown.


class JobError(Exception):
    """A job's ranks have failed. The message is the one to show to the user."""


def run(job: Job, peers: Peers) -> None:
    """Spawns the ranks and waits for them, unless a launcher has started this process as one."""
    if job.trainer().strategy.cluster_environment.creates_processes_externally:  # type: ignore[attr-defined]
        rank.run(job)
        return
    environment = {"MASTER_PORT": os.environ.get("MASTER_PORT") or str(find_free_network_port())}
    if peers.size > 1:  # The first node's command already serves a store at that port.
        environment[AGENT_STORE] = "True"
    failures = mp.get_context("spawn").SimpleQueue()
    workers = mp.start_processes(_work, (job, environment, failures), job.devices, join=False)
    assert workers is not None
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        while not workers.join(grace_period=_GRACE_SECONDS):
            pass
    except (mp.ProcessExitedException, mp.ProcessRaisedException) as error:
        causes = [(_SIGNAL if getattr(error, "signal_name", None) else _EXIT_STATUS, f"A rank ended: {error}")]
        while not failures.empty():
            causes.append(failures.get())
        raise JobError(min(causes, key=lambda cause: cause[0])[1]) from None
    except KeyboardInterrupt:
        raise InterruptedError("The run was interrupted.") from None
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
        for process in workers.processes:
            process.join(1)
            process.kill()
            process.join()


def _work(local_rank: int, job: Job, environment: dict[str, str], failures: SimpleQueue) -> None:
    os.environ.update(environment, LOCAL_RANK=str(local_rank))
    try:
        rank.run(job)
    except Exception as error:
        kind = _OTHER_RANK_FAILED if isinstance(error, RankError) else _OWN_ERROR
        failures.put((kind, explain(error)[:4000]))  # Nobody reads the pipe yet, so the message must fit into it.
        raise SystemExit(1) from None
