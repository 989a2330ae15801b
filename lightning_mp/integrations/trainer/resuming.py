"""Where Lightning picks or opens a checkpoint without asking the strategy.

Lightning does that before the strategy's first hook, so these patches are made on import. They leave the Trainers of
other strategies, and checkpoints that are files, to Lightning.
"""

import io
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.plugins.environments import SLURMEnvironment
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.core import saving
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_warn

from lightning_mp.checkpoint import folder, latest, single
from lightning_mp.checkpoint.walk import replaced
from lightning_mp.integrations.trainer.checkpoints import CheckpointHooks

_lightnings_hpc_resume_path = vars(_CheckpointConnector)["_hpc_resume_path"].fget
_lightnings_parse_ckpt_path = _CheckpointConnector._parse_ckpt_path
_lightnings_link_checkpoint = ModelCheckpoint._link_checkpoint
_lightnings_load = saving.pl_load


def install() -> None:
    _CheckpointConnector._hpc_resume_path = property(_hpc_resume_path)  # type: ignore[assignment, method-assign]
    _CheckpointConnector._parse_ckpt_path = _parse_ckpt_path  # type: ignore[assignment, method-assign]
    ModelCheckpoint._link_checkpoint = staticmethod(_link_checkpoint)  # type: ignore[method-assign]
    saving.pl_load = _load


def _hpc_resume_path(connector: _CheckpointConnector) -> str | None:
    if not isinstance(connector.trainer.strategy, CheckpointHooks):
        return _lightnings_hpc_resume_path(connector)
    return latest.newest_requeued(connector.trainer.default_root_dir)


def _parse_ckpt_path(connector: _CheckpointConnector, state_fn: TrainerFn, ckpt_path: Any, **known: bool) -> Any:
    trainer = connector.trainer
    if not isinstance(trainer.strategy, CheckpointHooks) or not _asks_for_the_last(connector, state_fn, ckpt_path):
        return _lightnings_parse_ckpt_path(connector, state_fn, ckpt_path, **known)
    paths = _on_exception_paths(trainer)
    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, ModelCheckpoint):
            found = callback._find_last_checkpoints(trainer)  # without their URL's scheme
            paths += found if single.is_local(callback.dirpath) else map(callback._fs.unstrip_protocol, found)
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
    return [each.ckpt_path for each in trainer.checkpoint_callbacks if isinstance(each, OnExceptionCheckpoint)]


def _asks_for_the_last(connector: _CheckpointConnector, state_fn: TrainerFn, ckpt_path: Any) -> bool:
    if ckpt_path is None and state_fn == TrainerFn.FITTING and _on_exception_paths(connector.trainer):
        return not (SLURMEnvironment.detect() and connector._hpc_resume_path)
    return ckpt_path == "last"


def _link_checkpoint(trainer: Trainer, filepath: str, linkpath: str) -> None:
    if isinstance(trainer.strategy, CheckpointHooks):
        trainer.strategy._link_checkpoint(filepath, linkpath)
    else:
        _lightnings_link_checkpoint(trainer, filepath, linkpath)


def _load(path_or_url: Any, map_location: Any = None, weights_only: bool | None = None) -> Any:
    """What `load_from_checkpoint` reads with."""
    if not isinstance(path_or_url, (str, Path)) or not folder.is_folder(path_or_url):
        return _lightnings_load(path_or_url, map_location=map_location, weights_only=weights_only)
    probe = io.BytesIO()  # torch knows the forms of `map_location`, so let it say where a saved CPU tensor goes
    torch.save(torch.empty(1, device="cpu"), probe)
    device = torch.load(io.BytesIO(probe.getvalue()), map_location, weights_only=True).device
    return replaced(folder.load(path_or_url, weights_only, lazy=False), lambda tensor, _: tensor.to(device))
