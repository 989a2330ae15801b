"""The five workloads, each with the plan that an expert would write for `ModelParallelStrategy`."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_mp.app.networks import GPT


@dataclass(frozen=True)
class Workload:
    build: Callable[[], nn.Module]
    inputs: tuple[int, ...]  # the shape of the global batch
    classes: int
    columns: tuple[str, ...]  # globs of layer names
    rows: tuple[str, ...]
    steps: int  # in one turn

    def batch(self) -> tuple[Tensor, Tensor]:
        stream = torch.Generator().manual_seed(1)
        if self.build is _gpt:
            text = torch.randint(self.classes, (2, *self.inputs), generator=stream)
            return text[0], text[1]
        labels = torch.randint(self.classes, self.inputs[:1], generator=stream)
        return torch.randn(self.inputs, generator=stream), labels


class Classifier(L.LightningModule):
    fused: bool | None = None

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return F.cross_entropy(self.net(batch[0]).flatten(0, -2), batch[1].flatten())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), fused=self.fused)


def mlp(*widths: int) -> nn.Sequential:
    return nn.Sequential(*[layer for sizes in pairwise(widths) for layer in (nn.Linear(*sizes), nn.GELU())][:-1])


def _gpt() -> nn.Module:
    return GPT(context=64, width=512, depth=4, heads=8)


def _conv() -> nn.Module:
    stages = [nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.GELU(), nn.MaxPool2d(2)) for a, b in pairwise(_CHANNELS)]
    return nn.Sequential(nn.Sequential(*stages, nn.Flatten()), *mlp(4096, 4096, 1024, 10))


_CHANNELS = (3, 64, 128, 256)
_PAIRS = ("0", "4"), ("2", "6")
_BLOCKS = ("blocks.*.query", "blocks.*.key", "blocks.*.value", "blocks.*.up"), ("blocks.*.mix", "blocks.*.down")
WORKLOADS = {
    "small": Workload(lambda: mlp(1000, 500, 1000, 500, 10), (128, 1000), 10, *_PAIRS, steps=25),
    "wide": Workload(lambda: mlp(1000, 4096, 4096, 4096, 500), (128, 1000), 500, *_PAIRS, steps=2),
    "gpt": Workload(_gpt, (4, 64), 256, *_BLOCKS, steps=3),
    "tall": Workload(lambda: mlp(256, 256, 256, 256, 10), (8192, 256), 10, *_PAIRS, steps=5),
    "conv": Workload(_conv, (64, 3, 32, 32), 10, ("1",), ("3",), steps=2),
}
