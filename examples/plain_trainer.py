"""An ordinary LightningModule on two processes. Only the `strategy` line knows of lightning_mp."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_mp import HybridParallelStrategy


class Regressor(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(100, 2000), nn.GELU(), nn.Linear(2000, 50))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = F.mse_loss(self.net(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    L.seed_everything(0)
    x = torch.randn(8192, 100)
    loader = DataLoader(TensorDataset(x, x[:, :50].abs()), batch_size=128, shuffle=True)
    trainer = L.Trainer(accelerator="cpu", devices=2, strategy=HybridParallelStrategy(), max_epochs=3)
    trainer.fit(Regressor(), loader)
