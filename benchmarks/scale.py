"""What one rank's host pays at start-up and in a validation step, among 8, 64 and 1,024 ranks.

    python benchmarks/scale.py

The model is the same at every size. The collectives return at once, so the CPU times are all that a rank pays beside
them. Each measurement has a process of its own.
"""

import logging
import multiprocessing
import statistics
import time
import warnings
from typing import Any
from unittest.mock import patch

import fake_peers
import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_mp import HybridParallelStrategy
from lightning_mp.comm.transports.base import done
from lightning_mp.comm.transports.torch_distributed import TorchDistributed

RANKS = (8, 64, 1024)
MODES = {
    "data": {"model_parallel_size": 1},
    "hybrid": {"model_parallel_size": 2},
    "hybrid, shard_optimizer": {"model_parallel_size": 2, "shard_optimizer": True},
    "data, shard_weights": {"model_parallel_size": 1, "shard_weights": True},
    "hybrid, shard_weights": {"model_parallel_size": 2, "shard_weights": True},
}
_WIDTH, _HIDDEN, _BLOCKS = 16, 1100, 32  # narrow, so that products hide nothing; no rank count divides the hidden size
_BATCHES, _REPEATS = 12, 3


class Timed(L.LightningModule):
    """Notes the CPU time at the end of the set-up, and of each validation batch."""

    def __init__(self) -> None:
        super().__init__()
        blocks = ((nn.Linear(_WIDTH, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, _WIDTH)) for _ in range(_BLOCKS))
        self.net = nn.Sequential(*(layer for block in blocks for layer in block))
        self.batch_ends: list[float] = []

    def training_step(self, batch: Tensor) -> Tensor:
        self.started = time.process_time()
        return self.net(batch).sum()

    def validation_step(self, batch: Tensor) -> None:
        self.log("loss", self.net(batch).sum(), sync_dist=True, on_step=True)
        self.batch_ends.append(time.process_time())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.0)


def _measure(ranks: int, options: dict[str, Any]) -> tuple[float, float]:
    """Seconds from `fit` to the first real training step, and of a steady validation step."""
    fake_peers.join(ranks)
    strategy = HybridParallelStrategy(shared_memory=False, min_shard_size=1 << 12, keep_sharded=True, **options)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    flags = {"max_epochs": 1, "limit_train_batches": 1, "num_sanity_val_steps": 0, "use_distributed_sampler": False}
    trainer = L.Trainer(accelerator="cpu", devices=8, num_nodes=ranks // 8, strategy=strategy, **flags, **quiet)
    module, loader = Timed(), DataLoader([torch.zeros(2, _WIDTH)] * _BATCHES, batch_size=None)
    with fake_peers.echoing(), patch.object(TorchDistributed, "_launch", lambda *_: done):
        start = time.process_time()
        trainer.fit(module, loader, loader)
    ends = module.batch_ends[2:]
    return module.started - start, statistics.median(after - before for before, after in zip(ends, ends[1:]))


def rows() -> dict[str, list[float]]:
    """Milliseconds for each of `RANKS`, the least of a few runs."""
    found: dict[str, list[float]] = {}
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for mode, options in MODES.items():
            for ranks in RANKS:
                runs = [pool.apply(_measure, (ranks, options)) for _ in range(_REPEATS)]
                for phase, seconds in zip(("start-up", "validation step"), zip(*runs)):
                    found.setdefault(f"{phase}: {mode}", []).append(1000 * min(seconds))
    return dict(sorted(found.items()))


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # the gathered memory holds anything
    import torch._dynamo as _  # noqa: F401  (or each process would time this import)

    print("| CPU ms of one rank |", " | ".join(f"{ranks:,} ranks" for ranks in RANKS), "|")
    print("| --- " * (len(RANKS) + 1) + "|")
    for name, values in rows().items():
        print(f"| {name} |", " | ".join(f"{value:.1f}" for value in values), "|")


if __name__ == "__main__":
    main()
