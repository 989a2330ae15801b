"""The command's task for a network that predicts the next byte of a text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from hydra.utils import instantiate
from torch import Tensor, nn
from torchmetrics.classification import MulticlassAccuracy

from lightning_mp.app.corpus import Corpus
from lightning_mp.app.networks import BYTES
from lightning_mp.app.peers import Peers
from lightning_mp.app.text import HELD_OUT, Text, TextTask
from lightning_mp.run.config import count, number

_TEST_BATCHES = 64


class NextByte(L.LightningModule):
    """Trains a network with cross-entropy. This is an ordinary module, which knows nothing of sharding."""

    def __init__(self, net: nn.Module, learning_rate: float) -> None:
        super().__init__()
        self.net, self.learning_rate = net, learning_rate
        self.accuracy = MulticlassAccuracy(BYTES, average="micro")

    def _predict(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.net(windows[:, :-1])
        return logits.flatten(0, 1), windows[:, -logits.shape[1] :].flatten()

    def training_step(self, windows: Tensor) -> Tensor:
        loss = F.cross_entropy(*self._predict(windows))
        self.log("train_loss", loss, prog_bar=True, sync_dist=True)
        return loss

    def test_step(self, windows: Tensor) -> None:
        logits, targets = self._predict(windows)
        self.accuracy.update(logits.argmax(1), targets)
        self.log("test_loss", F.cross_entropy(logits, targets), sync_dist=True, batch_size=len(windows))
        self.log("test_accuracy", self.accuracy, batch_size=len(windows))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.learning_rate)


@dataclass(frozen=True)
class _Windows:
    """A sample of `width` bytes begins at each byte of the split."""

    corpus: Corpus
    split: range
    width: int

    def __len__(self) -> int:
        return len(self.split) - self.width + 1

    def batch(self, indices: Sequence[int]) -> Tensor:
        windows = b"".join(self.corpus.read(self.split[i], self.split[i] + self.width) for i in indices)
        return torch.frombuffer(bytearray(windows), dtype=torch.uint8).view(len(indices), -1).long()


class ByteTask(TextTask):
    """A sample has `model.context` bytes and the one after."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        model = config["model"]
        config["learning_rate"] = number("learning_rate", config["learning_rate"])
        if str(model["_target_"]).startswith("lightning_mp."):
            model |= {name: count(f"model.{name}", size) for name, size in model.items() if name != "_target_"}
        self.sample_length = count("model.context", model.get("context")) + 1

    def prepare(self, peers: Peers) -> None:
        self.corpus = Corpus(self.config["data"]["path"], b"\n")
        if len(self.corpus) < HELD_OUT * self.sample_length:
            raise self.too_short(f"{HELD_OUT * self.sample_length} bytes")

    def module(self) -> NextByte:
        return NextByte(instantiate(self.config["model"]), self.config["learning_rate"])

    def meta_module(self) -> NextByte:
        with torch.device("meta"):
            return self.module()

    def data(self) -> Text:
        training, held_out = (_Windows(self.corpus, split, self.sample_length) for split in self.splits())
        tested = min(len(held_out), _TEST_BATCHES * self.global_batch)
        return Text(training, held_out, self.global_batch, tested, self.config["seed"])
