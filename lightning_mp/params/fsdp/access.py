"""Finds the FSDP mode of a tensor."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_mp.params.fsdp.state import FSDPState


def state_of(tensor: Any) -> "FSDPState":
    """Returns the mode of a tensor that is known to be FSDP-sharded."""
    return tensor.context.weights_mode
