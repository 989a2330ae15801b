"""Starts the ranks' processes and their process group, and handles what spawned ranks return."""

import atexit
import os
import sys
from datetime import timedelta
from typing import Any, cast

import psutil
import torch
import torch.distributed as dist
from lightning.fabric.plugins import ClusterEnvironment
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn

from lightning_mp._compat.trainer import internals
from lightning_mp.comm.store import without_old_keys
from lightning_mp.init.materialise import built_on_meta
from lightning_mp.params.host_memory import lack_of_room
from lightning_mp.params.reshard import reshard
from lightning_mp.tensor.parameters import replace

_SAVED_PATHS = ("last_model_path", "best_model_path")  # These are attributes of a `ModelCheckpoint`.


def default_start_method(launched_externally: bool) -> str:
    """Returns "popen", except where running the command line again would be wrong.

    A notebook has no command line, and that of a Hydra sweep would repeat every job.
    """
    if launched_externally:
        return "popen"
    if internals.is_interactive():
        return "fork"
    return "spawn" if _in_a_hydra_sweep() else "popen"


def _in_a_hydra_sweep() -> bool:
    """Looks without importing Hydra, which may not be installed."""
    config: Any = getattr(sys.modules.get("hydra.core.hydra_config"), "HydraConfig", None)
    return config is not None and config.initialized() and getattr(config.get().mode, "name", None) == "MULTIRUN"


def start_process_group(
    environment: ClusterEnvironment, backend: str, device: torch.device, ranks: int, timeout: timedelta
) -> None:
    patience = max(timeout, timedelta(minutes=5))  # Starting may take much longer than a step.
    store = _store_of_this_attempt(environment, patience)
    device_id = device if "nccl" in backend else None  # Given a device, gloo fails to make subgroups.
    internals.init_process_group(environment, backend, timeout=patience, device_id=device_id, store=store)
    if dist.get_world_size() != ranks:
        raise ValueError(
            f"This program runs as {dist.get_world_size()} processes, but the Trainer asks for {ranks}. "
            "Set `devices` and `num_nodes` to match."
        )


def _store_of_this_attempt(environment: ClusterEnvironment, timeout: timedelta) -> dist.Store | None:
    """Returns torchrun's store without the keys of earlier attempts, or None without torchrun.

    torchrun keeps its store when it restarts the ranks, with the dead ranks' addresses in it.
    """
    if dist.is_initialized() or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    store = dist.TCPStore(environment.main_address, environment.main_port, timeout=timeout)
    return without_old_keys(store, environment.global_rank(), environment.world_size(), timeout)


def end_with_this_process(parent: int) -> None:
    """Kills the parent when this process exits.

    With "popen", rank 0 is the parent and ends the job when a rank fails. If rank 0 is frozen, its child must do so.
    """

    def kill() -> None:
        if os.getppid() == parent:
            psutil.Process(parent).kill()

    atexit.register(kill)


def leave_large_module_behind(trainer: Trainer) -> None:
    """Chooses whether spawned ranks return the weights of a module that was built on the meta device.

    They do so only if no checkpoint has the trained weights, and the host has room for them.
    """
    module, strategy = trainer.lightning_module, cast(Any, trainer.strategy)
    if module not in built_on_meta or not strategy.keeps_sharded:
        return
    parameters = [parameter for _, parameter in sorted(module.named_parameters(), key=lambda pair: pair[0])]
    if trainer.state.fn == "fit":
        paths = [getattr(each, name, "") for each in trainer.checkpoint_callbacks for name in _SAVED_PATHS]
        if path := strategy.broadcast(next(filter(None, paths), None)):
            whereabouts = f"Pass `ckpt_path` to further Trainer calls: a checkpoint was saved as {path}."
        elif lack_of_room(parameters, strategy._mesh.world) is None:
            for parameter in parameters:
                parameter.grad = None
                reshard(parameter, None, torch.device("cpu"))
            return
        else:
            whereabouts = (
                "No checkpoint callback has saved the trained weights, and the host has no room for them. To keep "
                "them, enable checkpointing, or call `lightning_mp.save_weights` in `on_fit_end`."
            )
        rank_zero_warn(f"The module stays on the meta device in the parent process. {whereabouts}")
    for parameter in parameters:
        replace(parameter, torch.empty(parameter.shape, dtype=parameter.dtype, device="meta"))
