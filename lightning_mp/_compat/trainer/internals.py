"""Lightning's private functions, and what is read of its private attributes."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.fabric import connector
from lightning.fabric.utilities import data, distributed, imports, optimizer
from lightning.pytorch import Trainer
from lightning.pytorch.core.optimizer import _configure_optimizers
from torch.optim.swa_utils import AveragedModel

from lightning_mp._compat.trainer.namespaces import namespace_of

init_process_group = distributed._init_dist_connection
optimizer_to_device = optimizer._optimizer_to_device
usable_cores = data._num_cpus_available


def is_interactive() -> bool:
    return imports._IS_INTERACTIVE


def precision_name(precision: Any) -> str:
    """Returns a name such as "16-mixed", for any spelling that a Trainer takes."""
    return str(connector._convert_precision_to_unified_args(precision))


def optimizers_in(configuration: Any) -> list:
    """Returns the optimizers in any result of `configure_optimizers`."""
    return _configure_optimizers(configuration)[0]


def attach(trainer: Any, module: Any, datamodule: Any) -> None:
    """Attaches the module and its data as `fit` does, so that the Trainer can count its steps."""
    trainer.strategy.connect(module)
    trainer._data_connector.attach_data(module, datamodule=datamodule)
    limits = trainer.min_steps, trainer.max_steps, trainer.min_epochs, trainer.max_epochs
    trainer.fit_loop.min_epochs, trainer.fit_loop.max_epochs = namespace_of(trainer).parse_loop_limits(*limits, trainer)


def trainer_of(module: Any) -> Any:
    """Returns the module's Trainer, or None where `module.trainer` would raise."""
    return getattr(module, "_trainer", None)


def report_meta_for_accelerators(root: torch.nn.Module) -> None:
    """Sets the `device` of LightningModules and metrics, on which their code makes tensors, to the meta device."""
    for module in root.modules():
        if isinstance(device := vars(module).get("_device"), torch.device) and device.type != "cpu":
            vars(module)["_device"] = torch.device("meta")


def running_hook(module: Any) -> str | None:
    return module._current_fx_name


def averaged_copies(trainer: Any) -> list[Any]:
    """Returns the copies of the module in which the Trainer's callbacks average the weights."""
    kinds = namespace_of(trainer).averaging_callbacks
    models = [getattr(each, "_average_model", None) for each in trainer.callbacks if isinstance(each, kinds)]
    return [each.module if isinstance(each, AveragedModel) else each for each in models if each is not None]


def training_loader(trainer: Trainer) -> Any:
    return trainer.fit_loop._data_source.dataloader()


def signal_connector(trainer: Trainer) -> Any:
    return trainer._signal_connector


def programs_own_handler(trainer: Trainer, number: int) -> Any:
    """Returns the handler that a signal had before the Trainer set its own."""
    return trainer._signal_connector._original_handlers.get(number)


def last_checkpoints(saver: Any, trainer: Trainer, with_scheme: bool) -> list[str]:
    """Returns the paths that a `ModelCheckpoint` has saved as "last". Lightning lists URLs without their scheme."""
    found = saver._find_last_checkpoints(trainer)
    return list(map(saver._fs.unstrip_protocol, found) if with_scheme else found)


def after_queued_writes(strategy: Any, function: Callable[[BaseException | None], None]) -> Any:
    """Calls `function(the error of a write, or None)` once the checkpoints so far are written.

    With `AsyncCheckpointIO` that happens in its one thread, which works in order, and the result is a future.
    """
    io = strategy.checkpoint_io
    if isinstance(io, namespace_of(strategy).AsyncCheckpointIO) and io._executor is not None:
        return io._executor.submit(lambda: function(io._error))
    return function(None)
