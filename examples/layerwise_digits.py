"""The layerwise hybrid on scikit-learn's digits: convolutions are data-parallel, the wide layers model-parallel."""

import lightning as L
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics.classification import MulticlassAccuracy

from lightning_mp import HybridParallelStrategy


class Digits(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Flatten())
        self.head = nn.Sequential(nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 256), nn.ReLU(), nn.Linear(256, 10))
        self.accuracy = MulticlassAccuracy(10, average="micro")

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        self.accuracy.update(self(batch[0]), batch[1])
        self.log("accuracy", self.accuracy, prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    L.seed_everything(0)
    digits = load_digits()
    data = TensorDataset(torch.tensor(digits.images).float()[:, None] / 16, torch.tensor(digits.target))
    training, held_out = random_split(data, [len(data) - 300, 300])
    trainer = L.Trainer(accelerator="cpu", devices=2, strategy=HybridParallelStrategy(layerwise=True), max_epochs=8)
    trainer.fit(Digits(), DataLoader(training, batch_size=32, shuffle=True), DataLoader(held_out, batch_size=50))
    trainer.print(f"accuracy on held-out digits: {trainer.callback_metrics['accuracy']:.3f}")
