"""Trains a small network on sequences of which a single one is too large for a process.

Its weights take under a megabyte, so sharding them cannot help, and neither can a smaller batch. By default one
sequence's activations take 2.4 GB. Under a cap of 2 GB a process, on Linux:

    (ulimit -d 2000000; python examples/one_large_sample.py --devices 1)   # runs out of memory
    (ulimit -d 2000000; python examples/one_large_sample.py --devices 4)   # trains and predicts
"""

import argparse

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_mp import HybridParallelStrategy


class Coverage(L.LightningModule):
    """Predicts for each base of a DNA sequence the share of G and C around it."""

    def __init__(self, width: int = 32, depth: int = 12) -> None:
        super().__init__()
        self.stem, self.head = nn.Conv1d(4, width, 7, padding="same"), nn.Conv1d(width, 1, 1)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.GroupNorm(1, width), nn.GELU(), nn.Conv1d(width, width, 3, padding="same", dilation=2**n))
            for n in range(depth)
        )

    def forward(self, bases: Tensor) -> Tensor:
        x = self.stem(F.one_hot(bases, 4).mT.to(self.dtype))
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)

    def training_step(self, bases: Tensor) -> Tensor:
        is_strong = (bases[:, None] >= 2).to(self.dtype)
        loss = F.mse_loss(self(bases), F.avg_pool1d(is_strong, 33, 1, 16))
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--devices", type=int, default=4)
    parser.add_argument("--length", type=int, default=500_000)
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args()

    L.seed_everything(0)
    strategy = HybridParallelStrategy(context_parallel=True)
    flags = {"max_epochs": 1, "logger": False, "enable_checkpointing": False}
    trainer = L.Trainer(accelerator="cpu", devices=args.devices, strategy=strategy, **flags)
    module, sequences = Coverage(), list(torch.randint(4, (args.steps, args.length)))
    trainer.fit(module, DataLoader(sequences))
    (prediction,) = trainer.predict(module, DataLoader(sequences[:1]))
    trainer.print(f"Predicted {prediction.shape[-1]:,} positions.")


if __name__ == "__main__":
    main()
