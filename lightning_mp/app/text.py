"""Real text, as batches that depend on the seed and the step alone, so that every mesh sees the same ones."""

from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import lightning as L
import numpy as np
import torch
from torch import Tensor

_HELD_OUT = 10  # the last tenth
_TEST_BATCHES = 64


def read_text(path: str | None, context: int) -> Tensor:
    if path is None:
        raw = "\n".join(topics[name] for name in sorted(topics)).encode()
    elif not Path(path).is_file():
        raise FileNotFoundError(f"data.path: {path} is no file. Give a text file, or leave it out for Python's manual.")
    else:
        raw = Path(path).read_bytes().removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
    least = _HELD_OUT * (context + 1)
    if len(raw) < least:
        size = f"too short ({len(raw)} bytes)" if raw else "empty"
        raise ValueError(f"data.path: {path or 'the manual'} is {size}. This model needs at least {least} bytes.")
    return torch.frombuffer(bytearray(raw), dtype=torch.uint8)


class TrainingBatches:
    """One replica's part of each step's windows. A checkpoint stores its position."""

    def __init__(self, windows: Tensor, size: int, seed: int, part: tuple[int, int], length: int) -> None:
        self._windows, self._size, self._seed, self._part, self._length = windows, size, seed, part, length
        self._position = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Tensor]:
        replica, replicas = self._part
        while True:
            starts = np.random.default_rng((self._seed, self._position)).integers(len(self._windows), size=self._size)
            self._position += 1
            yield self._windows[torch.from_numpy(starts).chunk(replicas)[replica]].long()

    def state_dict(self) -> dict[str, int]:
        return {"position": self._position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._position = state["position"]


class Text(L.LightningDataModule):
    """A batch has windows of `context` bytes and the one after. `batch_size` is the global one."""

    def __init__(self, path: str | None, context: int, batch_size: int, seed: int) -> None:
        super().__init__()
        text = read_text(path, context)
        parts = text.tensor_split([len(text) - len(text) // _HELD_OUT])
        self.training, self.held_out = (part.unfold(0, context + 1, 1) for part in parts)
        self.batch_size, self._seed = batch_size, seed

    def train_dataloader(self) -> TrainingBatches:
        assert self.trainer is not None
        length = self.trainer.max_steps * self.trainer.accumulate_grad_batches
        return TrainingBatches(self.training, self.batch_size, self._seed, self._part(), length)

    def test_dataloader(self) -> torch.utils.data.DataLoader:
        replica, replicas = self._part()
        count = min(-(-len(self.held_out) // self.batch_size), _TEST_BATCHES) * self.batch_size
        starts = (torch.arange(count) * len(self.held_out) // count).split(self.batch_size)
        batches = [self.held_out[each.chunk(replicas)[replica]].long() for each in starts]
        return torch.utils.data.DataLoader(batches, batch_size=None)  # type: ignore[arg-type]

    def _part(self) -> tuple[int, int]:
        assert self.trainer is not None
        strategy = self.trainer.strategy
        return getattr(strategy, "data_parallel_rank", 0), getattr(strategy, "data_parallel_size", 1)
