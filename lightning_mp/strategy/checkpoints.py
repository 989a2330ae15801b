"""The strategy's hooks for saving and loading."""

from collections.abc import Collection, Mapping
from typing import Any

from lightning.fabric.utilities.optimizer import _optimizer_to_device
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.utilities import rank_zero_warn
from torch.optim import Optimizer

from lightning_mp.checkpoint import folder, single
from lightning_mp.layers.meta import has_meta
from lightning_mp.strategy.choice import GridChoice
from lightning_mp.strategy.collectives import CollectiveHooks
from lightning_mp.strategy.optimizers import ShardedOptimizer
from lightning_mp.strategy.placement import is_sharded


class CheckpointHooks(CollectiveHooks):
    _choice: GridChoice
    _sharded_optimizers: list[ShardedOptimizer]
    _loading = "the checkpoint"

    def _begin(self, loaded_later: Collection[str] = ()) -> Any:
        """Shard the module, unless this run already has."""
        raise NotImplementedError

    def _beside(self, optimizer: Optimizer) -> ShardedOptimizer:
        assert self._grid is not None
        optimizer = optimizer.optimizer if isinstance(optimizer, LightningOptimizer) else optimizer
        if all(each.optimizer is not optimizer for each in self._sharded_optimizers):
            self._sharded_optimizers.append(ShardedOptimizer(optimizer, self._grid, self._settings.shard_optimizer))
        return next(each for each in self._sharded_optimizers if each.optimizer is optimizer)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        for each in self._sharded_optimizers:
            if each.divided and each.optimizer is getattr(optimizer, "optimizer", optimizer) and not self._is_failing():
                return each.state_dict()
        return super().optimizer_state(optimizer)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        grid, checkpoint = self._grid, {**checkpoint, **self._choice.stored(self.world_size)}
        if self._is_failing():
            assert self.lightning_module is not None
            if is_sharded(self.lightning_module) or any(each.divided for each in self._sharded_optimizers):
                rank_zero_warn(f"{filepath} is not written: a rank has failed, and its part of the weights with it.")
                return
            if not self.is_global_zero:
                return
            grid = None
        if self._settings.sharded_checkpoint:
            folder.save(checkpoint, filepath, grid, storage_options)
            return
        if grid is not None:
            checkpoint = single.collected(checkpoint, grid)
        with single.failing_together(grid, filepath):
            if self.is_global_zero and self._has_default_io(filepath) and storage_options is None:
                single.save(checkpoint, filepath)
            elif self.is_global_zero:
                self.checkpoint_io.save_checkpoint(checkpoint, filepath, storage_options=storage_options)

    def _has_default_io(self, path: Any) -> bool:
        return type(self.checkpoint_io) is TorchCheckpointIO and single.is_local(path)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        module, self._loading = self.lightning_module, str(checkpoint_path)
        lazy = module is not None and (has_meta(module) or is_sharded(module))
        if type(self.checkpoint_io) is TorchCheckpointIO and folder.is_folder(checkpoint_path):
            return folder.load(checkpoint_path, weights_only, lazy)
        with single.naming_the_file(checkpoint_path):
            if lazy and self._has_default_io(checkpoint_path):
                checkpoint = single.load_lazily(checkpoint_path, weights_only)
            else:
                checkpoint = super().load_checkpoint(checkpoint_path, weights_only)
        if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
            raise ValueError(f"{checkpoint_path} is no Lightning checkpoint. For bare weights use `load_weights`.")
        return checkpoint

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        self._choice.resume(checkpoint)
        if has_meta(self.lightning_module):
            self._begin(loaded_later=checkpoint["state_dict"].keys())
        try:
            super().load_model_state_dict(checkpoint, strict)
        except RuntimeError as error:
            if "loading state_dict" not in str(error):
                raise
            raise RuntimeError(f"{self._loading} does not match this module. {error}") from None

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"]):
            try:
                self._beside(optimizer).load_state_dict(saved)
            except ValueError as error:
                raise ValueError(f"{self._loading} does not match this optimizer: {error}") from None
            _optimizer_to_device(optimizer, self.root_device)
