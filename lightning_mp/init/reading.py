"""What to tell a user whose code needs the values of a meta-built module before it has any."""

import itertools
from collections.abc import Sequence
from types import FrameType

from torch import Tensor

from lightning_mp._compat.dispatch import without_torch_function
from lightning_mp.init import callers
from lightning_mp.init.edit_log import log_of


def label(tensor: Tensor) -> str | None:
    """Names a module's tensor, or the loaded one from which this one was computed."""
    with without_torch_function():
        log = log_of(tensor)
        return f"`{log.owner[1]}` of shape {log.layout.shape}" if log.owner else log.computed_from


def is_loaded(tensor: Tensor) -> bool:
    """Whether its values come from `load_weights`."""
    log = log_of(tensor)
    return log.computed_from is not None or any(edit.is_load for edit in log.edits)


def refusal(function: str, operands: Sequence[Tensor]) -> str | None:
    """The message for a call that reads these meta tensors, if one is a module's."""
    if (name := next(filter(None, map(label, operands)), None)) is None:
        return None
    return (
        f"`{function}` cannot read a layer's {name}: it is on the meta device and has no values until the Trainer has "
        "started. Do this later, for example in `on_fit_start`, or build the module in memory, as a callback of yours "
        "that copies it in `setup` requires. In place of `load_from_checkpoint`, build the module and call "
        "`load_weights`."
    )


def check_distribution(frame: FrameType, tensor: Tensor) -> None:
    """torch's constraints ask for a tensor's device, and then fail on a new tensor there that nothing could name."""
    if frame.f_globals.get("__name__") == "torch.distributions.constraints" and is_loaded(tensor):
        raise RuntimeError(refusal("torch.distributions", [tensor]))


def check_to_empty(tensor: Tensor) -> None:
    """Called for `empty_like` on another device, which is how `Module.to_empty` replaces each tensor."""
    frames = itertools.islice(callers.frames(), 3)
    if is_loaded(tensor) and any(frame.f_code.co_qualname.startswith("Module.to_empty") for frame in frames):
        raise RuntimeError(
            f"`to_empty` would discard what `load_weights` has loaded into a layer's {label(tensor)}. Leave it out: "
            "the Trainer gives the module its memory."
        )
