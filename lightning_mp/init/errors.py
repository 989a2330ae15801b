"""The errors for code that needs the values of a meta-built module before it has any."""

from collections.abc import Sequence

from torch import Tensor

from lightning_mp._compat.dispatch import without_torch_function
from lightning_mp.init.callers import is_called_from
from lightning_mp.init.edit_log import log_of


def cannot_read(function: str, operands: Sequence[Tensor]) -> str | None:
    """Returns the message for a call that reads these meta tensors, or None if none of them belongs to a module."""
    with without_torch_function():
        name = next(filter(None, (log_of(tensor).label for tensor in operands)), None)
    if name is None:
        return None
    return (
        f"`{function}` cannot read a layer's {name}: it is on the meta device and has no values until the Trainer has "
        "started. Do this later, for example in `on_fit_start`, or build the module in memory. The latter is needed if "
        "one of your callbacks copies the module in `setup`. In place of `load_from_checkpoint`, build the module and "
        "call `load_weights`."
    )


def check_distribution(tensor: Tensor) -> None:
    """Raises if torch's constraints read a loaded tensor's device. They would go on to fail on a nameless tensor."""
    if log_of(tensor).is_loaded and is_called_from("torch.distributions.constraints."):
        raise RuntimeError(cannot_read("torch.distributions", [tensor]))


def check_to_empty(tensor: Tensor) -> None:
    """Raises if this `empty_like` of a loaded tensor comes from `Module.to_empty`."""
    if log_of(tensor).is_loaded and is_called_from("torch.nn.modules.module.Module.to_empty", depth=3):
        raise RuntimeError(
            f"`to_empty` would discard what `load_weights` has loaded into a layer's {log_of(tensor).label}. Leave it "
            "out: the Trainer gives the module its memory."
        )
