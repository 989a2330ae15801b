"""The command's LightningModule. It knows nothing of sharding."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics.classification import MulticlassAccuracy

from lightning_mp.app.networks import BYTES


class NextByte(L.LightningModule):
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
