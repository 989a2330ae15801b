"""A user's script, for the tests of launchers. It stores the trained weights in the working folder."""

import logging
import os
import signal
import sys
import time
from pathlib import Path

import lightning as L
import torch
from lab import QUIET, Task, mlp, vectors
from lightning.pytorch.cli import LightningCLI
from torch.utils.data import DataLoader

from lightning_mp import HybridParallelStrategy

torch.set_default_dtype(torch.float64)


class Program(Task):
    def __init__(self, trouble: str = ""):
        torch.manual_seed(int(os.environ.get("LOCAL_RANK", "0")))
        super().__init__(mlp(torch.nn.Dropout(0.2)))
        self.trouble = trouble

    def train_dataloader(self):
        return DataLoader(vectors() * (1 if self.trouble in ("", "once") else 100_000), batch_size=None)

    def on_train_batch_end(self, *_):
        if self.trouble and self.global_step == 3:
            Path(f"{self.global_rank}.pid").write_text(str(os.getpid()))
            if self.trouble == "once" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and self.global_rank == 1:
                raise KeyError("the first attempt")
            if self.trouble == "freeze" and self.global_rank == 0:
                os.kill(os.getpid(), signal.SIGSTOP)
            if self.trouble == f"raise{self.global_rank}":
                time.sleep(0.5)
                raise KeyError("the first cause")

    def on_fit_end(self):
        if self.global_rank == 0:
            torch.save(self.state_dict(), "weights")


def train(start_method=None, trouble=""):
    launchers = logging.getLogger("lightning.fabric")  # a fork of the tests has it silenced
    launchers.setLevel(logging.INFO), launchers.addHandler(logging.StreamHandler())
    timeout = 5 if trouble == "freeze" else None
    strategy = HybridParallelStrategy(min_shard_size=0, start_method=start_method, timeout=timeout)
    module = Program(trouble)
    L.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, precision="64-true", **QUIET).fit(module)
    return module


if __name__ == "__main__":
    if sys.argv[1] == "fit":
        LightningCLI(Program, seed_everything_default=False)
    elif (trained := train(*sys.argv[1:])).global_rank == 0:
        torch.save(trained.state_dict(), "weights")
