"""The data of the built-in models. A batch depends only on the seed and the step, so every mesh sees the same ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import lightning as L
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_mp.app.corpus import Corpus
from lightning_mp.app.task import Task, absolute
from lightning_mp.run.config import count

HELD_OUT = 10  # The last tenth of the corpus is held out for the test.


class TextTask(Task):
    """The base of the tasks that read `data.path`."""

    global_batch: int
    sample_length: int
    corpus: Corpus

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        data, trainer = config["data"], config["trainer"]
        if data.pop("_target_", None) is not None:
            raise ValueError("data._target_ needs a LightningModule of your own as model._target_. Use data.path here.")
        if "max_epochs" in trainer and "limit_train_batches" not in trainer:
            raise ValueError("This model draws its samples at random, and has no epochs. Use trainer.max_steps.")
        data["path"], self.global_batch = absolute(data["path"]), count("data.batch_size", data["batch_size"])
        trainer["max_steps"] = count("trainer.max_steps", trainer["max_steps"])
        trainer.setdefault("use_distributed_sampler", False)

    def module_and_batch(self) -> tuple[Any, Tensor]:
        return self.meta_module(), torch.zeros(self.global_batch, self.sample_length, dtype=torch.int64)

    def splits(self) -> tuple[range, range]:
        """Returns the bytes of the corpus to train on, and those that are held out."""
        edge = len(self.corpus) - len(self.corpus) // HELD_OUT
        return range(edge), range(edge, len(self.corpus))

    def too_short(self, needed: str) -> ValueError:
        size = f"too short ({len(self.corpus)} bytes)" if len(self.corpus) else "empty"
        return ValueError(f"data.path: {self.corpus.name} is {size}. This model needs at least {needed}.")


class Samples(Protocol):
    """The overlapping samples of one split of a corpus."""

    def __len__(self) -> int: ...

    def batch(self, indices: Sequence[int]) -> Tensor: ...


@dataclass
class TrainingBatches:
    """Yields one replica's samples of each global batch. A checkpoint stores its position."""

    samples: Samples
    global_batch: int
    seed: int
    length: int
    replica: int
    replicas: int
    position: int = 0

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Tensor]:
        while True:
            generator = np.random.default_rng((self.seed, self.position))
            indices = generator.integers(len(self.samples), size=self.global_batch)
            self.position += 1
            yield self.samples.batch(np.array_split(indices, self.replicas)[self.replica].tolist())

    def state_dict(self) -> dict[str, int]:
        return {"position": self.position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.position = state["position"]


class Text(L.LightningDataModule):
    """`batch_size` is the global one. The test takes `tested` evenly spread samples, rounded up to full batches."""

    def __init__(self, training: Samples, held_out: Samples, batch_size: int, tested: int, seed: int) -> None:
        super().__init__()
        self.training, self.held_out, self.batch_size = training, held_out, batch_size
        self._tested, self._seed = -(-tested // batch_size) * batch_size, seed

    def train_dataloader(self) -> TrainingBatches:
        assert self.trainer is not None
        length = self.trainer.max_steps * self.trainer.accumulate_grad_batches
        return TrainingBatches(self.training, self.batch_size, self._seed, length, *self._replica())

    def test_dataloader(self) -> DataLoader:
        replica, replicas = self._replica()
        indices = (torch.arange(self._tested) * len(self.held_out) // self._tested).split(self.batch_size)
        batches = [self.held_out.batch(each.chunk(replicas)[replica].tolist()) for each in indices]
        return DataLoader(batches, batch_size=None)  # type: ignore[arg-type]

    def _replica(self) -> tuple[int, int]:
        """Returns the index of this rank's data-parallel replica, and the number of replicas."""
        assert self.trainer is not None
        strategy = self.trainer.strategy
        return getattr(strategy, "data_parallel_rank", 0), getattr(strategy, "data_parallel_size", 1)
