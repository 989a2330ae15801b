"""The strategy's hooks for saving and loading."""

import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO
from lightning.pytorch.utilities import rank_zero_warn
from torch.optim import Optimizer

from lightning_mp.checkpoint import folder, lazy, single, storage
from lightning_mp.engine.sharder import is_sharded
from lightning_mp.integrations.trainer.auto import AutoMesh
from lightning_mp.integrations.trainer.collectives import CollectiveHooks
from lightning_mp.parallel.deferred.materialise import check_loaded, has_meta
from lightning_mp.parallel.optimizer.sharded import ShardedOptimizer


class CheckpointHooks(CollectiveHooks):
    _choice: AutoMesh
    _sharded_optimizers: list[ShardedOptimizer]
    _loading = "the checkpoint"
    _remove_after_linking: str | None = None  # an old checkpoint that the link "last" still leads to

    def _begin(self, loaded_later: Collection[str] = ()) -> Any:
        """Shard the module, unless this run already has."""
        raise NotImplementedError

    def _beside(self, optimizer: Optimizer) -> ShardedOptimizer:
        assert self._mesh is not None
        optimizer = optimizer.optimizer if isinstance(optimizer, LightningOptimizer) else optimizer
        if all(each.optimizer is not optimizer for each in self._sharded_optimizers):
            self._sharded_optimizers.append(ShardedOptimizer(optimizer, self._mesh, self._config.shard_optimizer))
        return next(each for each in self._sharded_optimizers if each.optimizer is optimizer)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        for each in self._sharded_optimizers:
            if each.divided and each.optimizer is getattr(optimizer, "optimizer", optimizer) and not self._is_failing():
                return each.state_dict()
        return super().optimizer_state(optimizer)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        mesh, checkpoint = self._mesh, {**checkpoint, **self._choice.stored(self.world_size)}
        if self._has_lost_a_part():
            rank_zero_warn(f"{filepath} is not written: a rank has failed, so the weights may not be complete.")
            return
        # Rank 0 alone removes a saver's old checkpoints after a save, so this is the last moment for the other ranks.
        lazy.rescue(filepath, *filter(None, (getattr(saver, "dirpath", None) for saver in self._savers())))
        if self._is_failing():
            if not self.is_global_zero:
                return
            mesh = None
        if self._config.sharded_checkpoint:
            if not self._has_default_io():
                rank_zero_warn(
                    "With sharded_checkpoint=True each rank writes its own part, so "
                    f"{type(self.checkpoint_io).__name__} is not used. Set it to False to save through the plugin."
                )
            if mesh is not None:
                mesh.drain("saving a checkpoint")
            folder.save(checkpoint, filepath, mesh, storage_options)
            return
        if mesh is not None:
            checkpoint = single.collected(checkpoint, mesh)
            mesh.drain("saving a checkpoint")
        with single.failing_together(mesh, filepath):
            # Lightning's own writer returns normally after a PermissionError, and may copy over the earlier file.
            if self.is_global_zero and self._has_default_io() and storage_options is None:
                single.save(checkpoint, filepath)
            elif self.is_global_zero:
                self.checkpoint_io.save_checkpoint(checkpoint, filepath, storage_options=storage_options)

    def _has_lost_a_part(self) -> bool:
        """Then nothing can be saved. Lightning takes the save for done, so what it does next is left out too."""
        if not self._is_failing():
            return False
        assert self.lightning_module is not None and self._mesh is not None
        if self._mesh.world.device is not None:  # an aborted collective may have left any values in the weights
            return True
        return is_sharded(self.lightning_module) or any(each.divided for each in self._sharded_optimizers)

    def _savers(self) -> list[Any]:
        trainer = getattr(self.lightning_module, "_trainer", None)
        return [] if trainer is None else trainer.checkpoint_callbacks

    def _finish_writing(self, filepath: Any) -> None:
        """Collective. Wait for `AsyncCheckpointIO`, and raise if one of its writes has failed."""
        io = self.checkpoint_io
        with single.failing_together(self._mesh, filepath):
            if isinstance(io, AsyncCheckpointIO) and io._executor is not None:
                io._executor.submit(lambda: None).result()  # its one thread works in order
                if io._error:
                    raise io._error

    def remove_checkpoint(self, filepath: Any) -> None:
        """`ModelCheckpoint` calls it after a save, and the old checkpoint must stay unless that one was written."""
        lazy.rescue(filepath)
        if not self.is_global_zero or self._has_lost_a_part():
            return
        for link in [saver.last_model_path for saver in self._savers() if getattr(saver, "save_last", None) == "link"]:
            with suppress(OSError):  # there is no link yet
                if os.path.islink(link) and os.path.samefile(link, filepath):
                    self._remove_after_linking = filepath
                    return
        io = self.checkpoint_io
        if isinstance(io, AsyncCheckpointIO) and io._executor is not None:  # its one thread works in order
            io._executor.submit(lambda: None if io._error else self._remove(filepath))
        else:
            self._remove(filepath)

    def _link_checkpoint(self, filepath: str, linkpath: str) -> None:
        """`ModelCheckpoint(save_last="link")`. Whatever fails, the link leads to a whole checkpoint."""
        if self._has_lost_a_part():
            return
        with single.failing_together(None if self._is_failing() else self._mesh, linkpath):
            if self.is_global_zero and os.path.abspath(filepath) != os.path.abspath(linkpath):
                storage.relink(linkpath, filepath)
        old, self._remove_after_linking = self._remove_after_linking, None
        if old is not None:
            self.remove_checkpoint(old)

    def _remove(self, path: Any) -> None:
        try:
            if self._is_our_folder(path):
                folder.remove(path)
            else:
                self.checkpoint_io.remove_checkpoint(path)
        except OSError as error:
            rank_zero_warn(f"Could not remove the old checkpoint {path} ({error}). Training goes on.")

    def _has_default_io(self) -> bool:
        return type(self.checkpoint_io) is TorchCheckpointIO

    def _is_our_folder(self, path: Any) -> bool:
        if self._has_default_io():
            return folder.is_folder(path)
        try:
            return folder.is_ours(path)
        except (ImportError, ValueError, OSError):  # a plugin may have URLs, or credentials, that fsspec lacks
            if self._config.sharded_checkpoint:
                raise
            return False

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        module, self._loading = self.lightning_module, str(checkpoint_path)
        lazily = module is not None and (has_meta(module) or is_sharded(module))
        if self._is_our_folder(checkpoint_path):
            if lazily and self._mesh is not None:  # a tensor may be read on some ranks only, or never
                folder.verify(checkpoint_path, self._mesh.world)
            return folder.load(checkpoint_path, weights_only, lazily)
        with single.naming_the_file(checkpoint_path):
            if lazily and self._has_default_io() and single.is_local(checkpoint_path):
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
        check_loaded(self.lightning_module, checkpoint["state_dict"])

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"]):
            try:
                self._beside(optimizer).load_state_dict(saved, self.root_device)
            except ValueError as error:
                raise ValueError(f"{self._loading} does not match this optimizer: {error}") from None
