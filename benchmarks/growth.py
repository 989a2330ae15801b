"""Time to plan ever deeper networks, and the memory of a run whose sequences have another length in each step."""

import gc
import time

import lightning as L
import psutil
import torch
from torch import nn

from lightning_mp import HybridParallelStrategy
from lightning_mp.plan.planner import make_plan
from lightning_mp.plan.tracer import Tracer


def seconds_to_plan(layers: int) -> float:
    net = nn.Sequential(*(part for _ in range(layers) for part in (nn.Linear(64, 64), nn.Tanh())))
    gc.collect()
    start, tracer = time.process_time(), Tracer(net)
    with tracer.tracing():
        net(torch.zeros(4, 64))
    make_plan(tracer.trace, 2, {}, 0)
    return time.process_time() - start


class Flattens(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(16, 1001), nn.Linear(1001, 16)

    def training_step(self, x: torch.Tensor) -> torch.Tensor:
        hidden = self.up(x)
        return self.down(hidden.flatten().tanh().view_as(hidden)).square().mean()

    def on_train_batch_end(self, *_: object) -> None:
        if self.global_step % 300 == 0:
            self.print(f"{self.global_step} steps: {psutil.Process().memory_info().rss >> 20} MiB")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.01)


if __name__ == "__main__":
    torch.set_num_threads(1)
    lengths = (torch.randperm(900, generator=torch.Generator().manual_seed(0)) + 100).tolist()
    strategy = HybridParallelStrategy(min_shard_size=0)
    trainer = L.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, barebones=True)
    trainer.fit(Flattens(), (torch.randn(length, 16) for length in lengths))
    for layers in (500, 2000, 8000) if trainer.is_global_zero else ():
        print(f"{layers} layers: planned in {seconds_to_plan(layers):.2f} s")
