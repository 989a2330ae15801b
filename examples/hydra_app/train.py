"""A Hydra app of your own that takes the `parallelism` group from the installed package.

python examples/hydra_app/train.py parallelism=hybrid trainer.devices=4
python examples/hydra_app/train.py --multirun parallelism=model,data
"""

import hydra
import lightning as L
import torch
import torch.nn.functional as F
from omegaconf import DictConfig
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(L.LightningModule):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 8))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(config: DictConfig) -> None:
    L.seed_everything(0)
    x = torch.randn(2048, 64)
    folder = hydra.core.hydra_config.HydraConfig.get().runtime.output_dir
    strategy = hydra.utils.instantiate(config.parallelism)
    trainer = L.Trainer(strategy=strategy, default_root_dir=folder, **config.trainer)
    trainer.fit(Classifier(config.width), DataLoader(TensorDataset(x, x[:, :8].argmax(1)), batch_size=64))


if __name__ == "__main__":
    main()
