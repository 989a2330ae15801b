"""Trains, saves and resumes a model that no process ever holds whole.

With its gradients and AdamW's state the default model takes 3.2 GB. Under a cap of 2 GB a process, on Linux:

    (ulimit -d 2000000; python examples/too_large_for_one.py --devices 1)   # runs out of memory
    (ulimit -d 2000000; python examples/too_large_for_one.py --devices 4)   # trains
"""

import argparse

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_mp import HybridParallelStrategy


class Denoiser(L.LightningModule):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
            for _ in range(depth)
        )

    def training_step(self, clean: Tensor) -> Tensor:
        x = clean + torch.randn_like(clean)
        for block in self.blocks:
            x = x + block(x)
        loss = F.mse_loss(x, clean)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--devices", type=int, default=4)
    parser.add_argument("--depth", type=int, default=24)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--resume", help="the checkpoint of an earlier run, on any number of devices")
    parser.add_argument("--out", default="outputs/large.ckpt")
    args = parser.parse_args()

    L.seed_everything(0)
    strategy = HybridParallelStrategy(sharded_checkpoint=True)
    flags = {"max_steps": args.steps, "logger": False, "enable_checkpointing": False}
    trainer = L.Trainer(accelerator="cpu", devices=args.devices, strategy=strategy, **flags)
    with trainer.init_module(empty_init=True):  # no memory yet: each rank will fill only its slices
        module = Denoiser(1024, args.depth)
    trainer.fit(module, DataLoader(list(torch.randn(256, 1024)), batch_size=8), ckpt_path=args.resume)
    trainer.save_checkpoint(args.out, weights_only=False)


if __name__ == "__main__":
    main()
