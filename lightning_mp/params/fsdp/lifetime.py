"""Creates and ends the `FSDPState`. The mesh's context owns it, since FSDP-sharded tensors may outlive their run."""

import gc

from lightning_mp._compat.patches import Patches
from lightning_mp.comm.mesh import Mesh
from lightning_mp.params.fsdp.state import FSDPState
from lightning_mp.params.placement import is_data_sharded
from lightning_mp.tensor.context import Context
from lightning_mp.tensor.mode import Level


def join_fsdp(patches: Patches, context: Context, mesh: Mesh, is_needed: bool) -> None:
    """Prepares the context's FSDP mode for a run that ends with `patches`. Creates the mode if it `is_needed`."""
    if is_needed and context.weights_mode is None:
        context.set_mode(Level.WEIGHTS, FSDPState(mesh))
    if isinstance(fsdp := context.weights_mode, FSDPState):
        fsdp.enter_run(patches)
        patches.on_undo(fsdp.set_weights, [])
        patches.on_undo(fsdp.clear_edits)  # In the next run, other ranks may have a new `FSDPState`.


def keep_fsdp_for_leftovers(patches: Patches, context: Context, mesh: Mesh) -> None:
    """Collective, in a run without FSDP. Ends the mode, unless some rank still has an FSDP-sharded tensor."""
    if any(map(is_data_sharded, context.live)):
        gc.collect()
    if not mesh.world.any([any(map(is_data_sharded, context.live))], "looking for FSDP-sharded tensors")[0]:
        context.set_mode(Level.WEIGHTS, None)
    elif context.weights_mode is None:
        join_fsdp(patches, context, mesh, is_needed=True)
