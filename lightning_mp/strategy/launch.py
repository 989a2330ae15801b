"""How the processes start."""

from typing import Any

import torch
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from lightning.fabric.utilities.imports import _IS_INTERACTIVE
from lightning.pytorch import Trainer
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.utilities import rank_zero_warn

from lightning_mp.layers.meta import built_on_meta
from lightning_mp.layers.recut import replace


def default_start_method(launched_externally: bool) -> str:
    """Subprocesses re-run the command line, which a notebook lacks and which in a sweep would repeat every job."""
    if launched_externally:
        return "popen"
    if _IS_INTERACTIVE:
        return "fork"
    return "spawn" if HydraConfig.initialized() and HydraConfig.get().mode == RunMode.MULTIRUN else "popen"


class Spawner(_MultiProcessingLauncher):
    """A module that no process can hold is not sent back to the parent."""

    def _collect_rank_zero_results(self, trainer: Trainer, results: Any) -> Any:
        module = trainer.lightning_module
        if module in built_on_meta and self._strategy.keeps_sharded:  # type: ignore[attr-defined]
            rank_zero_warn(
                "The module stays on the meta device in the parent process. Its trained weights are in the checkpoint: "
                "pass `ckpt_path` to further Trainer calls."
            )
            for parameter in module.parameters():
                replace(parameter, torch.empty(parameter.shape, dtype=parameter.dtype, device="meta"))
        return super()._collect_rank_zero_results(trainer, results)
