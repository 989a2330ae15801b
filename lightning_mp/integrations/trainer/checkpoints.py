"""Implements the strategy's hooks that save, remove and load checkpoints."""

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
from lightning_mp.checkpoint import errors, folder, lazy, removal, single, storage
from lightning_mp.checkpoint.stream import TensorStream
from lightning_mp.init.materialise import has_meta
from lightning_mp.params.reshard import is_sharded

if TYPE_CHECKING:
    from lightning_mp.integrations.trainer.strategy import HybridParallelStrategy


class Checkpoints:
    """The checkpoint code of the strategy. It uses the strategy's private members, which are hidden only from users."""

    def __init__(self, strategy: "HybridParallelStrategy", as_folders: bool) -> None:
        self._strategy, self._as_folders = strategy, as_folders
        self._remove_after_linking: str | None = None  # an old checkpoint that the link "last" still points to
        self.last_loaded = "the checkpoint"  # for error messages

    def save(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any) -> None:
        strategy = self._strategy
        if self._weights_may_be_lost():
            rank_zero_warn(f"{filepath} is not written: a rank has failed, so the weights may not be complete.")
            return
        # After a save only rank 0 is told to remove old checkpoints, so the other ranks must read from them now.
        lazy.read_into_memory(filepath, *filter(None, (getattr(each, "dirpath", None) for each in self._callbacks())))
        if strategy._is_failing() and not strategy.is_global_zero:
            return
        mesh = strategy._usable_mesh()
        if self._as_folders:
            if not self._has_default_io():
                rank_zero_warn(
                    "With sharded_checkpoint=True each rank writes its own shards, so "
                    f"{type(strategy.checkpoint_io).__name__} is not used. Set it to False to save through the plugin."
                )
            if mesh is not None:
                mesh.drain("saving a checkpoint")
            folder.save(checkpoint, filepath, mesh, storage_options)
            return
        # We avoid Lightning's default writer. It ignores a PermissionError, and may copy over the earlier file.
        needs_plugin = not self._has_default_io() or storage_options is not None
        if mesh is not None:
            needs_plugin = mesh.world.broadcast_object(needs_plugin, 0, "saving a checkpoint")
        if not needs_plugin:
            if mesh is not None or strategy.is_global_zero:
                single.save(checkpoint, filepath, mesh)
            return
        if mesh is not None:  # A plugin needs all full tensors at once.
            stream = TensorStream(mesh)
            checkpoint = stream.replace(checkpoint, stream.gather)
            mesh.drain("saving a checkpoint")
        with errors.writing(filepath, mesh):
            if strategy.is_global_zero:
                strategy.checkpoint_io.save_checkpoint(checkpoint, filepath, storage_options=storage_options)

    def save_before_requeue(self, save: Callable[[str], None], path: str) -> None:
        """Saves on all ranks and waits for asynchronous writes, since SLURM may end a requeued job at once."""
        # Only `fit` makes optimizers. A checkpoint without its progress would be the newest, and restart the training.
        if self._strategy.optimizers:
            save(path)
        with errors.writing(path, self._strategy._mesh):
            if future := after_queued_writes(self._strategy, _raise):
                future.result()

    def remove(self, filepath: Any) -> None:
        """Removes an old checkpoint for `ModelCheckpoint`, but only once the new one is written and linked."""
        lazy.read_into_memory(filepath)
        if not self._strategy.is_global_zero or self._weights_may_be_lost():
            return
        for link in [each.last_model_path for each in self._callbacks() if getattr(each, "save_last", None) == "link"]:
            with suppress(OSError):  # There may be no link yet.
                if os.path.islink(link) and os.path.samefile(link, filepath):
                    self._remove_after_linking = filepath
                    return
        after_queued_writes(self._strategy, lambda error: None if error else self._remove_now(filepath))

    def link(self, filepath: str, linkpath: str) -> None:
        """Implements `ModelCheckpoint(save_last="link")`. Whatever fails, the link points to a complete checkpoint."""
        if self._weights_may_be_lost():
            return
        with errors.writing(linkpath, self._strategy._usable_mesh()):
            if self._strategy.is_global_zero and os.path.abspath(filepath) != os.path.abspath(linkpath):
                if os.path.isdir(linkpath) and not os.path.islink(linkpath):
                    self._remove_now(linkpath)
                storage.relink(linkpath, filepath)
        old, self._remove_after_linking = self._remove_after_linking, None
        if old is not None:
            self._strategy.remove_checkpoint(old)

    def load(self, path: Any, weights_only: bool | None, original: Callable) -> dict[str, Any]:
        """Returns the checkpoint, with lazy tensors if the module is or will be sharded. `original` is Lightning's."""
        module, mesh, self.last_loaded = self._strategy.lightning_module, self._strategy._mesh, str(path)
        lazily = module is not None and (has_meta(module) or is_sharded(module) or self._will_shard())
        if self._is_our_folder(path):
            return folder.load(path, weights_only, lazily, None if mesh is None else mesh.world)
        with errors.reading_file(path):
            if lazily and self._has_default_io() and single.is_local(path):
                checkpoint = single.load_lazily(path, weights_only)
            else:
                checkpoint = original(path, weights_only)
        if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
            raise ValueError(f"{path} is not a Lightning checkpoint. For bare weights use `load_weights`.")
        return checkpoint

    def explain(self, error: RuntimeError) -> str:
        """Returns a message for an error of `load_state_dict`, which reports a failed read as if it were a mismatch."""
        if re.search(r"(Missing|Unexpected) key\(s\)|size mismatch", str(error)):
            return f"{self.last_loaded} does not match this module. {error}"
        failure = "Memory ran out while loading" if errors.is_out_of_memory(error) else "Could not load"
        return f"{failure} {self.last_loaded}. {error}"

    def is_read_in_shards(self, module: nn.Module) -> bool:
        """Returns whether to shard a module that is in memory before the last checkpoint is loaded into it.

        To load the full module, a rank would read a chunk from each of many ranks. But a user's `load_state_dict` or
        hook may replace weights, which would then stay unsharded. torch's lazy layers have such hooks.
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

    def _weights_may_be_lost(self) -> bool:
        """Returns whether a failed rank may have taken shards with it, so that nothing can be saved.

        Lightning assumes that the save succeeded, so the removal and the link that follow must be skipped too.
        """
        strategy = self._strategy
        if not strategy._is_failing():
            return False
        assert strategy.lightning_module is not None and strategy._mesh is not None
        if strategy._mesh.world.device is not None:  # An aborted NCCL collective may have corrupted the weights.
            return True
        has_zero1_state = strategy._engine is not None and strategy._engine.optimizers.any_uses_zero1
        return has_zero1_state or is_sharded(strategy.lightning_module)

    def _callbacks(self) -> list[Any]:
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
        except (ImportError, ValueError, OSError):  # A plugin may know URLs or credentials that fsspec does not.
            if self._as_folders:
                raise
            return False


def _raise(error: BaseException | None) -> None:
    if error is not None:
        raise error
