"""What a step works with: Trainers for its grid, or plain ones if it is run on one device for comparison."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import Tensor, nn
from torch.utils.data import DataLoader
from turns import QUIET
from workloads import Classifier

from gpu_check.llama import Shape
from gpu_check.steps import ALONE, Grid
from lightning_mp import HybridParallelStrategy, local_tensor

Batch = tuple[Tensor, ...]
Results = dict[str, Tensor]

sgd = partial(torch.optim.SGD, lr=0.2, momentum=0.9)


def are_gpus(cards: int) -> bool:
    """A CPU build of torch has cards only through the tests' stand-in, which is as slow as a CPU and has no Triton."""
    return cards > 0 and torch.backends.cuda.is_built()


def text(length: int = 16, samples: int = 8, vocabulary: int = Shape.vocabulary, steps: int = 3) -> list[Batch]:
    """Global batches of tokens and their labels."""
    stream = torch.Generator().manual_seed(1)
    shape = (samples, length)
    return [tuple(torch.randint(vocabulary, shape, generator=stream) for _ in range(2)) for _ in range(steps)]


class Task(Classifier):
    def __init__(self, net: nn.Module, optimizer: Callable = sgd) -> None:
        super().__init__(net)
        self.make_optimizer = optimizer

    def training_step(self, batch: Any) -> Tensor:
        loss = super().training_step(batch)
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True, batch_size=len(batch[0]))
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.make_optimizer(self.parameters())


def weights(module: nn.Module) -> Results:
    return {name: tensor.to("cpu", copy=True) for name, tensor in module.state_dict().items()}


def changes(after: Results, before: Results) -> Results:
    """A wrong gradient shows in these in full, where the weights themselves would hardly differ."""
    return {f"change of {name}": after[name].cpu() - before[name] for name in before}


def assert_sharded(module: nn.Module, most: float = 0.6) -> None:
    held = sum(local_tensor(p).numel() for p in module.parameters()) / sum(p.numel() for p in module.parameters())
    assert held <= most, f"This rank holds {held:.0%} of the weights, so they were not sharded."


class _IsSharded(L.Callback):
    def on_train_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        assert_sharded(module)

    on_validation_end = on_test_end = on_predict_end = on_train_end


@dataclass
class Lab:
    grid: Grid
    rank: int
    cards: int  # 0 on the CPU
    folder: Path  # empty, and shared by the ranks

    @property
    def alone(self) -> bool:
        return self.grid == ALONE

    @property
    def device(self) -> torch.device:
        return self._device_of(self.rank)

    def _device_of(self, rank: int) -> torch.device:
        return torch.device("cuda", rank % self.cards) if self.cards else torch.device("cpu")

    def prepare(self) -> None:
        if self.cards:
            torch.cuda.set_device(self.device)
        torch.set_num_threads(1)
        torch.set_default_dtype(torch.float32)
        torch.set_float32_matmul_precision("highest")  # no TF32
        torch.manual_seed(0)

    def trainer(self, options: dict[str, Any] | None = None, **flags: Any) -> L.Trainer:
        """`options` are for the strategy, and `flags` for the Trainer. On a grid, a call fails unless it shards."""
        if not self.alone:
            flags["callbacks"] = [*flags.get("callbacks", ()), _IsSharded()]
            flags["strategy"] = HybridParallelStrategy(
                model_parallel_size=self.grid.model,
                parallel_devices=[self._device_of(rank) for rank in range(self.grid.ranks)],
                process_group_backend=None if self.cards else "cpu:gloo",
                min_shard_size=0,
                **(options or {}),
            )
        flags["plugins"] = [*flags.get("plugins", ()), LightningEnvironment()]  # also inside a cluster's job
        usual = {"max_epochs": 1, "use_distributed_sampler": False, "default_root_dir": self.folder, **QUIET}
        # Lightning checks `devices` against the real cards, and then follows the strategy's `parallel_devices`.
        return L.Trainer(accelerator=self.device.type, devices=1, **(usual | flags))

    def loader(self, trainer: L.Trainer, batches: Sequence[Batch] | None = None) -> DataLoader:
        """This replica's part of each global batch."""
        strategy: Any = trainer.strategy
        parts, mine = (1, 0) if self.alone else (strategy.data_parallel_size, strategy.data_parallel_rank)
        own: Any = [tuple(tensor.chunk(parts)[mine] for tensor in batch) for batch in batches or text()]
        return DataLoader(own, batch_size=None)

    def fit(
        self,
        module: L.LightningModule,
        batches: Sequence[Batch] | None = None,
        before: Results | None = None,
        ckpt_path: Path | None = None,
        **flags: Any,
    ) -> Results:
        """Trains. Returns the logged values, and how the weights have changed from `before` or the module's own."""
        before = before or weights(module)
        trainer = self.trainer(**flags)
        trainer.fit(module, self.loader(trainer, batches), ckpt_path=ckpt_path)
        return {**changes(weights(module), before), **trainer.callback_metrics}
