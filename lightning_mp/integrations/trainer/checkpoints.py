"""Saving, removing and loading checkpoints, for the strategy's hooks."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from torch import nn

from lightning_mp._compat.modules import loads_as_torch_does
from lightning_mp._compat.notices import rank_zero_warn
from lightning_mp._compat.trainer.internals import after_queued_writes, trainer_of
from lightning_mp._compat.trainer.namespaces import namespace_of
from lightning_mp.checkpoint import folder, gathering, lazy, removal, single, storage
from lightning_mp.checkpoint.memory import is_out_of_memory
from lightning_mp.init.materialise import has_meta
from lightning_mp.params.reshard import is_sharded

if TYPE_CHECKING:
    from lightning_mp.integrations.trainer.strategy import HybridParallelStrategy


class Checkpoints:
    """A part of the strategy, whose private members it shares: they are private only to keep them from users."""

    def __init__(self, strategy: "HybridParallelStrategy", as_folders: bool) -> None:
        self._strategy, self._as_folders = strategy, as_folders
        self._remove_after_linking: str | None = None  # an old checkpoint that the link "last" still leads to
        self.last_loaded = "the checkpoint"  # for messages

    def save(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any) -> None:
        strategy = self._strategy
        if self._has_lost_a_part():
            rank_zero_warn(f"{filepath} is not written: a rank has failed, so the weights may not be complete.")
            return
        # Rank 0 alone removes a saver's old checkpoints after a save, so this is the last moment for the other ranks.
        lazy.rescue(filepath, *filter(None, (getattr(saver, "dirpath", None) for saver in self._savers())))
        if strategy._is_failing() and not strategy.is_global_zero:
            return
        mesh = strategy._usable_mesh()
        if self._as_folders:
            if not self._has_default_io():
                rank_zero_warn(
                    "With sharded_checkpoint=True each rank writes its own part, so "
                    f"{type(strategy.checkpoint_io).__name__} is not used. Set it to False to save through the plugin."
                )
            if mesh is not None:
                mesh.drain("saving a checkpoint")
            folder.save(checkpoint, filepath, mesh, storage_options)
            return
        # Lightning's own writer returns normally after a PermissionError, and may copy over the earlier file.
        is_ours = self._has_default_io() and storage_options is None
        if mesh is not None and mesh.world.broadcast_object(is_ours, 0, "saving a checkpoint"):
            single.save_from_slices(checkpoint, filepath, mesh)
            return
        if mesh is not None:
            checkpoint = gathering.collected(checkpoint, mesh)
            mesh.drain("saving a checkpoint")
        with single.failing_together(mesh, filepath):
            if strategy.is_global_zero and is_ours:
                single.save(checkpoint, filepath)
            elif strategy.is_global_zero:
                strategy.checkpoint_io.save_checkpoint(checkpoint, filepath, storage_options=storage_options)

    def save_before_requeue(self, save: Callable[[str], None], path: str) -> None:
        """Collective. SLURM may end the job as soon as it is requeued, so this waits until all is written."""
        # Only `fit` makes optimizers. A checkpoint without its progress would be the newest, and restart the training.
        if self._strategy.optimizers:
            save(path)
        with single.failing_together(self._strategy._mesh, path):
            if future := after_queued_writes(self._strategy, _raise):
                future.result()

    def remove(self, filepath: Any) -> None:
        """`ModelCheckpoint` calls it after a save, and the old checkpoint must stay unless that one was written."""
        lazy.rescue(filepath)
        if not self._strategy.is_global_zero or self._has_lost_a_part():
            return
        for link in [saver.last_model_path for saver in self._savers() if getattr(saver, "save_last", None) == "link"]:
            with suppress(OSError):  # there is no link yet
                if os.path.islink(link) and os.path.samefile(link, filepath):
                    self._remove_after_linking = filepath
                    return
        after_queued_writes(self._strategy, lambda error: None if error else self._remove_now(filepath))

    def link(self, filepath: str, linkpath: str) -> None:
        """`ModelCheckpoint(save_last="link")`. Whatever fails, the link leads to a whole checkpoint."""
        if self._has_lost_a_part():
            return
        with single.failing_together(self._strategy._usable_mesh(), linkpath):
            if self._strategy.is_global_zero and os.path.abspath(filepath) != os.path.abspath(linkpath):
                if os.path.isdir(linkpath) and not os.path.islink(linkpath):
                    self._remove_now(linkpath)
                storage.relink(linkpath, filepath)
        old, self._remove_after_linking = self._remove_after_linking, None
        if old is not None:
            self._strategy.remove_checkpoint(old)

    def load(self, path: Any, weights_only: bool | None, lightnings: Callable) -> dict[str, Any]:
        """A module that is sharded, or is about to be, gets tensors that are read when they are used."""
        module, mesh, self.last_loaded = self._strategy.lightning_module, self._strategy._mesh, str(path)
        lazily = module is not None and (has_meta(module) or is_sharded(module) or self._will_shard())
        if self._is_our_folder(path):
            return folder.load(path, weights_only, lazily, None if mesh is None else mesh.world)
        with single.naming_the_file(path):
            if lazily and self._has_default_io() and single.is_local(path):
                checkpoint = single.load_lazily(path, weights_only)
            else:
                checkpoint = lightnings(path, weights_only)
        if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
            raise ValueError(f"{path} is no Lightning checkpoint. For bare weights use `load_weights`.")
        return checkpoint

    def explain(self, error: RuntimeError) -> str:
        """For an error of `load_state_dict`, which reports a failed copy as it does a wrong name or shape."""
        if re.search(r"(Missing|Unexpected) key\(s\)|size mismatch", str(error)):
            return f"{self.last_loaded} does not match this module. {error}"
        failure = "Memory ran out while loading" if is_out_of_memory(error) else "Could not load"
        return f"{failure} {self.last_loaded}. {error}"

    def is_read_in_shards(self, module: nn.Module) -> bool:
        """Whether to shard a whole module before the last checkpoint is loaded into it.

        To load it whole, a rank would read a chunk from each of many ranks. But code of the user's may replace weights
        while they load, and those would stay whole. Lazy layers have hooks, and so count as such code.
        """
        strategy = self._strategy
        has_many_chunks = strategy._config.shard_weights and strategy.world_size > folder.FEW_CHUNKS
        return (
            has_many_chunks
            and self._is_our_folder(self.last_loaded)
            and all(map(loads_as_torch_does, module.modules()))
        )

    def _will_shard(self) -> bool:
        mesh, config = self._strategy._mesh, self._strategy._config
        if mesh is None or mesh.world.size == 1 or self._strategy._call is not None:
            return False
        return mesh.model.size > 1 or config.is_auto or config.shard_weights or config.shard_optimizer

    def _has_lost_a_part(self) -> bool:
        """Then nothing can be saved. Lightning takes the save for done, so what it does next is left out too."""
        strategy = self._strategy
        if not strategy._is_failing():
            return False
        assert strategy.lightning_module is not None and strategy._mesh is not None
        if strategy._mesh.world.device is not None:  # an aborted collective may have left any values in the weights
            return True
        has_divided_state = strategy._engine is not None and strategy._engine.optimizers.any_is_divided
        return has_divided_state or is_sharded(strategy.lightning_module)

    def _savers(self) -> list[Any]:
        trainer = trainer_of(self._strategy.lightning_module)
        return [] if trainer is None else trainer.checkpoint_callbacks

    def _remove_now(self, path: Any) -> None:
        try:
            if self._is_our_folder(path):
                removal.remove(path)
            else:
                self._strategy.checkpoint_io.remove_checkpoint(path)
        except OSError as error:
            rank_zero_warn(f"Could not remove the old checkpoint {path} ({error}). Training goes on.")

    def _has_default_io(self) -> bool:
        return type(self._strategy.checkpoint_io) is namespace_of(self._strategy).TorchCheckpointIO

    def _is_our_folder(self, path: Any) -> bool:
        if self._has_default_io():
            return folder.is_folder(path)
        try:
            return folder.is_ours(path)
        except (ImportError, ValueError, OSError):  # a plugin may have URLs, or credentials, that fsspec lacks
            if self._as_folders:
                raise
            return False


def _raise(error: BaseException | None) -> None:
    if error is not None:
        raise error
