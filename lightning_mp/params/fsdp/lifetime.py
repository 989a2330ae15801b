"""Creates and ends the `FSDPState`. The mesh's context owns it, since FSDP-sharded tensors may outlive their run."""

import gc

from lightning_mp._compat.patches import Patches
from lightning_mp.comm.mesh import Mesh
from lightning_mp.params.fsdp.access import fsdp_of
from lightning_mp.params.fsdp.state import FSDPState
from lightning_mp.params.placement import is_fsdp
from lightning_mp.tensor.context import Context
from lightning_mp.tensor.mode import Level


def join_fsdp(patches: Patches, context: Context, mesh: Mesh, is_needed: bool) -> FSDPState | None:
    """Returns the context's FSDP mode for a run that ends with `patches`. Creates the mode if it `is_needed`."""
    if is_needed and fsdp_of(context) is None:
        context.set_mode(Level.WEIGHTS, FSDPState(mesh))
    if (fsdp := fsdp_of(context)) is not None:
        fsdp.enter_run(patches)
        patches.on_undo(fsdp.set_weights, [])
        patches.on_undo(fsdp.clear_edits)  # In the next run, other ranks may have a new `FSDPState`.
        if context.splits_samples:
            patches.set(mesh.model, "serve_others", fsdp.before_collective_in_replica)
    return fsdp


def fsdp_for_leftovers(patches: Patches, context: Context, mesh: Mesh) -> FSDPState | None:
    """Collective, in a run without FSDP. Ends the mode, unless some rank still has an FSDP-sharded tensor."""
    if any(map(is_fsdp, context.live)):
        gc.collect()
    if not mesh.world.any([any(map(is_fsdp, context.live))], "looking for FSDP-sharded tensors")[0]:
        context.set_mode(Level.WEIGHTS, None)
        return None
    return fsdp_of(context) or join_fsdp(patches, context, mesh, is_needed=True)
