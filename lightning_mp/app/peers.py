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

from lightning_mp.comm.store import without_old_keys
from lightning_mp.run.config import count, duration

AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"  # it is "True" if the ranks' parent serves the store at MASTER_PORT
_LEAST_PATIENCE = timedelta(minutes=5)  # processes take their time to start, however short a step's timeout is
_HEARTBEAT_SECONDS, _LINGER_SECONDS = 10.0, 30.0


class PeerError(Exception):
    """Another copy of the command has failed, or does not answer."""


class Peers:
    """They talk through the job's store, since there is no process group yet. Each public method is collective.

    A peer is a rank under SLURM and torchrun. Without a launcher it is the process that starts one node's ranks.
    """

    def __init__(self, rank: int = 0, size: int = 1, node: int = 0, is_first_on_node: bool = True) -> None:
        self.rank, self.size, self._node, self._is_first_on_node = rank, size, node, is_first_on_node
        self._store: Any = None
        self._round, self._patience = 0, _LEAST_PATIENCE

    @classmethod
    def join(cls, config: DictConfig, devices: Callable[[], int]) -> "Peers":
        """`devices` returns the number of ranks on a node."""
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
        """The process group later uses the same server, so it runs for as long as this object lives."""
        self._patience, has_agent = max(timeout, _LEAST_PATIENCE), os.environ.get(AGENT_STORE) == "True"
        address, port, is_server = launcher.main_address, launcher.main_port, self.rank == 0 and not has_agent
        try:
            store = dist.TCPStore(address, port, None, is_server, self._patience, multi_tenant=True)
        except dist.DistError as error:
            raise PeerError(
                f"Cannot {'listen' if is_server else 'reach rank 0'} at {address}:{port}. Check MASTER_ADDR, and give "
                f"each job that runs at the same time its own MASTER_PORT. ({str(error).splitlines()[0]})"
            ) from error
        fresh = without_old_keys(store, self.rank, self.size, self._patience) if has_agent else store
        self._store = dist.PrefixStore("lightning_mp/peers", fresh)

    def once(self, work: Callable[[], Any]) -> Any:
        """Rank 0 calls `work`, and all get its result, which travels as JSON."""
        return self._share(work, self.rank == 0, "job")

    def once_on_each_node(self, work: Callable[[], Any]) -> Any:
        """Likewise for the first peer of each node, and the others on that node."""
        return self._share(work, self._is_first_on_node, f"node/{self._node}")

    def gather_from_nodes(self, word: str) -> list[str]:
        """Rank 0 gets each node's word, and the others get nothing."""
        if self._store is None:
            return word.split()
        key = f"{self._round}/words"
        self.once_on_each_node(lambda: self._store.append(key, f"{word} "))
        return self._store.get(key).decode().split() if self.rank == 0 else []

    @contextmanager
    def failing_together(self, explain: Callable[[BaseException], str]) -> Iterator[None]:
        """If the block raises on any peer, it raises on all, and with that cause."""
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

    def _share(self, work: Callable[[], Any], is_worker: bool, name: str) -> Any:
        """One round. It ends when all peers have arrived, which leaves its failure empty, or when one has failed."""
        if self._store is None:
            return work()
        result, failure = f"{self._round}/result/{name}", f"{self._round}/failure"
        if is_worker and not self._store.check([failure]):
            with self._heartbeat():
                self._store.set(result, json.dumps(work()))
        if self._store.add(f"{self._round}/arrived", 1) == self.size:
            self._store.compare_set(failure, "", "")
        beats = 0
        while not _becomes_true(lambda: self._store.check([failure]), self._patience.total_seconds()):
            if beats == (beats := self._store.add("heartbeats", 0)):
                raise PeerError(
                    f"Not all of the job's {self.size} processes answered within {self._patience}. See the others' "
                    "output. Under SLURM, start the command with srun."
                )
        if cause := self._store.get(failure).decode():
            raise PeerError(cause)
        self._round += 1
        return json.loads(self._store.get(result))

    @contextmanager
    def _heartbeat(self) -> Iterator[None]:
        """A download may take longer than any timeout, so the others wait for as long as this process lives."""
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
        """The store may end with rank 0, so rank 0 stays until the others have read the last round."""
        self._store.add(key := f"{self._round}/{outcome}", 1)
        if self.rank == 0:
            _becomes_true(lambda: self._store.add(key, 0) >= self.size, _LINGER_SECONDS)


def _becomes_true(condition: Callable[[], bool], seconds: float) -> bool:
    """It asks less and less often. Unlike the store's own waiting, it lets Ctrl-C through."""
    start = time.monotonic()
    while not condition():
        if (waited := time.monotonic() - start) > seconds:
            return False
        time.sleep(min(0.005 + waited / 10, 1))
    return True


def _launcher(config: DictConfig) -> Any:
    """The cluster environment that the Trainer will choose: the user's, or the first that Lightning detects."""
    plugins = OmegaConf.select(config, "trainer.plugins")
    given = [*(plugins if OmegaConf.is_list(plugins) else [plugins]), config.parallelism.get("cluster_environment")]
    for each in given:
        if OmegaConf.is_dict(each) and str(each.get("_target_")).endswith("Environment"):
            return instantiate(each)
    names = ("TorchElastic", "SLURM", "LSF", "MPI", "Lightning")
    return next(kind for name in names if (kind := getattr(environments, f"{name}Environment")).detect())()
