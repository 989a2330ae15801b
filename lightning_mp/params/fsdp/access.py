"""Finds the FSDP mode of a context or a tensor."""

from typing import TYPE_CHECKING, Any

from lightning_mp.tensor.context import Context

if TYPE_CHECKING:
    from lightning_mp.params.fsdp.state import FSDPState


def fsdp_of(context: Context | None) -> "FSDPState | None":
    """Returns the context's FSDP mode, if it has one."""
    return None if context is None else context.weights_mode  # type: ignore[return-value]


def state_of(tensor: Any) -> "FSDPState":
    """Returns the mode of a tensor that is known to be FSDP-sharded."""
    return tensor.context.weights_mode
