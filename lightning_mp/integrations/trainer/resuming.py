"""Replaces the code in which Lightning picks or opens a checkpoint without asking the strategy.

That code cannot open a sharded checkpoint, and would pick one whose save did not finish.
"""

import io
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lightning_mp._compat.notices import rank_zero_warn
from lightning_mp._compat.patches import Patches
from lightning_mp._compat.trainer.internals import last_checkpoints
from lightning_mp._compat.trainer.namespaces import namespace_of
from lightning_mp._compat.trainer.run_patches import replace_checkpoint_search
from lightning_mp.checkpoint import folder, latest, single
from lightning_mp.checkpoint.walk import replaced


def run_trainer_call(trainer: Trainer, call: Callable, *args: Any, **kwargs: Any) -> Any:
    """Runs `call` with our checkpoint search. The launcher calls this, since the search precedes every hook."""
    with Patches() as patches:
        replace_checkpoint_search(patches, trainer, partial(_requeued, trainer), partial(_resolve, trainer))
        return call(*args, **kwargs)


def _requeued(trainer: Trainer) -> str | None:
    return latest.newest_requeued(trainer.default_root_dir)


def _resolve(trainer: Trainer, original: Callable, state_fn: TrainerFn, ckpt_path: Any, **known: bool) -> Any:
    """Returns the path to resume from. For "last" that is the newest checkpoint whose save has finished."""
    if not _asks_for_the_last(trainer, state_fn, ckpt_path):
        return original(state_fn, ckpt_path, **known)
    paths = _on_exception_paths(trainer)
    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, namespace_of(trainer).ModelCheckpoint):
            paths += last_checkpoints(callback, trainer, with_scheme=not single.is_local(callback.dirpath))
    path = latest.newest(paths)
    if path is None:
        rank_zero_warn(
            f'.{state_fn.value}(ckpt_path="last") is set, but there is no last checkpoint available. No checkpoint '
            "will be loaded. `ModelCheckpoint(save_last=True)` writes one."
        )
    elif ckpt_path is None:
        rank_zero_warn(f"`fit` has no `ckpt_path`, but an `OnExceptionCheckpoint`, so it resumes from {path}.")
    return path


def _on_exception_paths(trainer: Trainer) -> list[str]:
    kind = namespace_of(trainer).OnExceptionCheckpoint
    return [each.ckpt_path for each in trainer.checkpoint_callbacks if isinstance(each, kind)]


def _asks_for_the_last(trainer: Trainer, state_fn: TrainerFn, ckpt_path: Any) -> bool:
    if ckpt_path is None and state_fn == TrainerFn.FITTING and _on_exception_paths(trainer):
        return not (namespace_of(trainer).SLURMEnvironment.detect() and _requeued(trainer))
    return ckpt_path == "last"


def load_file_or_folder(
    original: Callable, path_or_url: Any, map_location: Any = None, weights_only: bool | None = None
) -> Any:
    """Replaces the loader of `load_from_checkpoint` with one that also opens sharded checkpoints."""
    if not isinstance(path_or_url, (str, Path)) or not folder.is_folder(path_or_url):
        return original(path_or_url, map_location=map_location, weights_only=weights_only)
    probe = io.BytesIO()  # `map_location` has many forms, so we let torch apply it to a small CPU tensor.
    torch.save(torch.empty(1, device="cpu"), probe)
    device = torch.load(io.BytesIO(probe.getvalue()), map_location, weights_only=True).device
    return replaced(folder.load(path_or_url, weights_only, lazy=False), lambda tensor, _: tensor.to(device))
