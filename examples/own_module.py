"""A module and its data for the `lightning-mp` command. They know nothing of it. From the project's root:

lightning-mp model._target_=examples.own_module.Classifier data._target_=examples.own_module.Rings +trainer.max_epochs=5
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(L.LightningModule):
    def __init__(self, width: int = 512, rate: float = 1e-3) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.rate = rate
        self.net = nn.Sequential(
            nn.Linear(2, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 3)
        )

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def test_step(self, batch: list[Tensor]) -> None:
        self.log("test_accuracy", (self.net(batch[0]).argmax(1) == batch[1]).float().mean(), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.rate)


class Rings(L.LightningDataModule):
    """Points in the plane, in three classes by their distance from the origin."""

    def __init__(self, batch_size: int = 64) -> None:
        super().__init__()
        self.batch_size = batch_size

    def _loader(self, samples: int, seed: int, shuffle: bool) -> DataLoader:
        points = torch.randn(samples, 2, generator=torch.Generator().manual_seed(seed))
        classes = torch.bucketize(points.norm(dim=1), torch.tensor([0.9, 1.5]))
        return DataLoader(TensorDataset(points, classes), batch_size=self.batch_size, shuffle=shuffle)

    def train_dataloader(self) -> DataLoader:
        return self._loader(2048, 0, shuffle=True)

    def test_dataloader(self) -> DataLoader:
        return self._loader(512, 1, shuffle=False)
