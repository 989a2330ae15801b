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
from lightning_mp.app.task import Task, read_text_settings
from lightning_mp.app.text import HELD_OUT, Text, parts_of, too_short
from lightning_mp.run.config import count, number

_TEST_BATCHES = 64


class NextByte(L.LightningModule):
    """It knows nothing of sharding."""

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
    corpus: Corpus
    part: range
    width: int

    def __len__(self) -> int:
        return len(self.part) - self.width + 1

    def batch(self, places: Sequence[int]) -> Tensor:
        windows = b"".join(self.corpus.read(self.part[place], self.part[place] + self.width) for place in places)
        return torch.frombuffer(bytearray(windows), dtype=torch.uint8).view(len(places), -1).long()


class ByteTask(Task):
    """A sample has `model.context` bytes and the one after."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        model = config["model"]
        self.global_batch = read_text_settings(config)
        config["learning_rate"] = number("learning_rate", config["learning_rate"])
        if str(model["_target_"]).startswith("lightning_mp."):
            model |= {name: count(f"model.{name}", size) for name, size in model.items() if name != "_target_"}
        self._width = count("model.context", model.get("context")) + 1

    def prepare(self, peers: Peers) -> None:
        self._corpus = Corpus(self.config["data"]["path"], b"\n", needs_text=False)
        if len(self._corpus) < HELD_OUT * self._width:
            raise too_short(self._corpus, f"{HELD_OUT * self._width} bytes")

    def module(self) -> NextByte:
        return NextByte(instantiate(self.config["model"]), self.config["learning_rate"])

    def data(self) -> Text:
        training, held_out = (_Windows(self._corpus, part, self._width) for part in parts_of(self._corpus))
        size = self.config["data"]["batch_size"]
        return Text(training, held_out, size, min(len(held_out), _TEST_BATCHES * size), self.config["seed"])

    def for_advice(self) -> tuple[Any, Tensor]:
        return self.outline(), torch.zeros(self.config["data"]["batch_size"], self._width, dtype=torch.int64)
