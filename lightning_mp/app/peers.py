"""The copies of the command that a launcher has started for one job, and how they agree before any Trainer runs."""

import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from hydra.utils import instantiate
from lightning.fabric.plugins import environments
from omegaconf import DictConfig, OmegaConf

from lightning_mp.app.errors import explain
from lightning_mp.comm.store import without_old_keys
from lightning_mp.run.config import count, duration

AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"  # "True" if the ranks' parent serves the store at MASTER_PORT
_MIN_TIMEOUT = timedelta(minutes=5)  # Processes are slow to start, however short a step's timeout is.
_HEARTBEAT_SECONDS, _LINGER_SECONDS = 10.0, 30.0


class PeerError(Exception):
    """Another copy of the command has failed, or does not answer."""


class Peers:
    """Peers talk through a TCPStore, since there is no process group yet. All must call each public method.

    A peer is a rank under SLURM and torchrun. Without a launcher it is the process that starts one node's ranks.
    """

    def __init__(self, rank: int = 0, size: int = 1, node: int = 0, is_first_on_node: bool = True) -> None:
        self.rank, self.size, self.node, self._is_first_on_node = rank, size, node, is_first_on_node
        self._store: Any = None
        self._round, self._timeout = 0, _MIN_TIMEOUT

    @classmethod
    def join(cls, config: DictConfig, devices: Callable[[], int]) -> "Peers":
        """Connects to the job's other processes, if there are any. `devices` returns the number of ranks on a node."""
        launcher, nodes = _launcher(config), count("trainer.num_nodes", config.trainer.num_nodes)
        node, local_rank = launcher.node_rank(), launcher.local_rank()
        if type(launcher).__name__ != "LightningEnvironment":
            peers = cls(launcher.global_rank(), launcher.world_size(), node, local_rank == 0)
        else:
            on_node = devices() if launcher.creates_processes_externally else 1
            if on_node * nodes > 1 and "MASTER_PORT" not in os.environ:
                raise ValueError("Without srun or torchrun, set MASTER_ADDR, MASTER_PORT and NODE_RANK on each node.")
            peers = cls(node * on_node + local_rank, nodes * on_node, node, local_rank == 0)
        if peers.size > 1:
            peers._connect(launcher, duration(OmegaConf.select(config, "parallelism.timeout")))
        return peers

    def _connect(self, launcher: Any, timeout: timedelta) -> None:
        """Opens the store. The process group later uses the same server, which runs as long as this object lives."""
        self._timeout, has_agent = max(timeout, _MIN_TIMEOUT), os.environ.get(AGENT_STORE) == "True"
        address, port, is_server = launcher.main_address, launcher.main_port, self.rank == 0 and not has_agent
        try:
            store = dist.TCPStore(address, port, None, is_server, self._timeout, multi_tenant=True)
        except dist.DistError as error:
            raise PeerError(
                f"Cannot {'listen' if is_server else 'reach rank 0'} at {address}:{port}. Check MASTER_ADDR, and give "
                f"each job that runs at the same time its own MASTER_PORT. ({str(error).splitlines()[0]})"
            ) from error
        fresh = without_old_keys(store, self.rank, self.size, self._timeout) if has_agent else store
        self._store = dist.PrefixStore("lightning_mp/peers", fresh)

    def once(self, work: Callable[[], Any]) -> Any:
        """Calls `work` on rank 0, and returns its result on all peers."""
        (result,) = self._all_gather(work, self.rank == 0).values()
        return result

    def once_on_each_node(self, work: Callable[[], Any]) -> dict[int, Any]:
        """Calls `work` on the first peer of each node, and returns the results by node on all peers."""
        return self._all_gather(work, self._is_first_on_node)

    @contextmanager
    def failing_on_all(self) -> Iterator[None]:
        """Makes the block raise on all peers if it raises on any, with that peer's message."""
        try:
            yield
            self.once(lambda: None)
        except BaseException as error:
            if self._store is not None:
                with suppress(dist.DistError):
                    self._store.compare_set(f"{self._round}/failure", "", f"{explain(error)} (on rank {self.rank})")
                    self._leave("failed")
            if isinstance(error, dist.DistError):
                raise PeerError("Rank 0 has ended or cannot be reached. See its output.") from error
            raise
        if self._store is not None:
            self._leave("passed")

    def _all_gather(self, work: Callable[[], Any], is_worker: bool) -> dict[int, Any]:
        """Runs one round, in which each worker calls `work` and publishes its result as JSON.

        The round ends when its key `failure` is set: to a message if a peer fails, or to "" once all have arrived.
        """
        if self._store is None:
            return {self.node: work()}
        results, failure = f"{self._round}/results", f"{self._round}/failure"
        if is_worker and not self._store.check([failure]):
            with self._heartbeat():
                self._store.append(results, json.dumps([self.node, work()]) + "\n")
        if self._store.add(f"{self._round}/arrived", 1) == self.size:
            self._store.compare_set(failure, "", "")
        beats = 0
        while not _becomes_true(lambda: self._store.check([failure]), self._timeout.total_seconds()):
            if beats == (beats := self._store.add("heartbeats", 0)):
                raise PeerError(
                    f"Not all of the job's {self.size} processes answered within {self._timeout}. See the others' "
                    "output. Under SLURM, start the command with srun."
                )
        if cause := self._store.get(failure).decode():
            raise PeerError(cause)
        self._round += 1
        return dict(map(json.loads, self._store.get(results).splitlines()))

    @contextmanager
    def _heartbeat(self) -> Iterator[None]:
        """Keeps the other peers waiting while this one lives, since a download may take longer than any timeout."""
        done = threading.Event()

        def beat() -> None:
            with suppress(dist.DistError):
                while not done.wait(_HEARTBEAT_SECONDS):
                    self._store.add("heartbeats", 1)

        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def _leave(self, outcome: str) -> None:
        """Makes rank 0 wait until the others have read the last round, since the store may end with it."""
        self._store.add(key := f"{self._round}/{outcome}", 1)
        if self.rank == 0:
            _becomes_true(lambda: self._store.add(key, 0) >= self.size, _LINGER_SECONDS)


def _becomes_true(condition: Callable[[], bool], seconds: float) -> bool:
    """Polls `condition` at growing intervals. Unlike the store's own `wait`, this can be interrupted by Ctrl-C."""
    start = time.monotonic()
    while not condition():
        if (waited := time.monotonic() - start) > seconds:
            return False
        time.sleep(min(0.005 + waited / 10, 1))
    return True


def _launcher(config: DictConfig) -> Any:
    """Returns the cluster environment that the Trainer will choose: the user's, or the first that is detected."""
    plugins = OmegaConf.select(config, "trainer.plugins")
    given = [*(plugins if OmegaConf.is_list(plugins) else [plugins]), config.parallelism.get("cluster_environment")]
    for each in given:
        if OmegaConf.is_dict(each) and str(each.get("_target_")).endswith("Environment"):
            return instantiate(each)
    names = ("TorchElastic", "SLURM", "LSF", "MPI", "Lightning")
    return next(kind for name in names if (kind := getattr(environments, f"{name}Environment")).detect())()
