"""Batches from a corpus that depend on the seed and the step alone, so that every mesh sees the same ones."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import lightning as L
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_mp.app.corpus import Corpus

HELD_OUT = 10  # the last tenth


class Samples(Protocol):
    """Those of one part of a corpus. They overlap."""

    def __len__(self) -> int: ...

    def batch(self, places: Sequence[int]) -> Tensor: ...


def parts_of(corpus: Corpus) -> tuple[range, range]:
    """The bytes to train on, and those that are held out."""
    edge = len(corpus) - len(corpus) // HELD_OUT
    return range(edge), range(edge, len(corpus))


def too_short(corpus: Corpus, needed: str) -> ValueError:
    size = f"too short ({len(corpus)} bytes)" if len(corpus) else "empty"
    return ValueError(f"data.path: {corpus.name} is {size}. This model needs at least {needed}.")


class TrainingBatches:
    """One replica's part of each step's samples. A checkpoint stores its position."""

    def __init__(self, samples: Samples, size: int, seed: int, part: tuple[int, int], length: int) -> None:
        self._samples, self._size, self._seed, self._part, self._length = samples, size, seed, part, length
        self._position = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Tensor]:
        replica, replicas = self._part
        while True:
            places = np.random.default_rng((self._seed, self._position)).integers(len(self._samples), size=self._size)
            self._position += 1
            yield self._samples.batch(np.array_split(places, replicas)[replica].tolist())

    def state_dict(self) -> dict[str, int]:
        return {"position": self._position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._position = state["position"]


class Text(L.LightningDataModule):
    """`batch_size` is the global one. The test takes `tested` samples that are spread evenly, in whole batches."""

    def __init__(self, training: Samples, held_out: Samples, batch_size: int, tested: int, seed: int) -> None:
        super().__init__()
        self.training, self.held_out, self.batch_size = training, held_out, batch_size
        self._tested, self._seed = -(-tested // batch_size) * batch_size, seed

    def train_dataloader(self) -> TrainingBatches:
        assert self.trainer is not None
        length = self.trainer.max_steps * self.trainer.accumulate_grad_batches
        return TrainingBatches(self.training, self.batch_size, self._seed, self._part(), length)

    def test_dataloader(self) -> DataLoader:
        replica, replicas = self._part()
        places = (torch.arange(self._tested) * len(self.held_out) // self._tested).split(self.batch_size)
        batches = [self.held_out.batch(each.chunk(replicas)[replica].tolist()) for each in places]
        return DataLoader(batches, batch_size=None)  # type: ignore[arg-type]

    def _part(self) -> tuple[int, int]:
        assert self.trainer is not None
        strategy = self.trainer.strategy
        return getattr(strategy, "data_parallel_rank", 0), getattr(strategy, "data_parallel_size", 1)
