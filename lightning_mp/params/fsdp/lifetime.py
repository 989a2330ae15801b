"""Which `FSDPState` a run has. It belongs to the mesh's context, since divided tensors may outlive their run."""

import gc

from lightning_mp._compat.patches import Patches
from lightning_mp.comm.mesh import Mesh
from lightning_mp.params.fsdp.shards import fsdp_of, is_fsdp
from lightning_mp.params.fsdp.state import FSDPState
from lightning_mp.tensor.context import Context
from lightning_mp.tensor.mode import Level


def join_fsdp(patches: Patches, context: Context, mesh: Mesh, is_needed: bool) -> FSDPState | None:
    """The context's, for a run that ends with `patches`. It is made if it `is_needed`."""
    if is_needed and fsdp_of(context) is None:
        context.set_mode(Level.WEIGHTS, FSDPState(mesh))
    if (division := fsdp_of(context)) is not None:
        patches.set(division, "is_run", True)
        patches.on_undo(division.set_weights, [])
        patches.on_undo(division.exchange.edits.clear)  # in the next run, other ranks may have a new division
        if context.splits_samples:
            patches.set(mesh.model, "serve_others", division.before_collective_in_replica)
    return division


def fsdp_for_leftovers(patches: Patches, context: Context, mesh: Mesh) -> FSDPState | None:
    """Collective, in a run that divides nothing. It ends the division, unless some rank still has a divided tensor."""
    if any(map(is_fsdp, context.live)):
        gc.collect()
    if not mesh.world.any([any(map(is_fsdp, context.live))], "looking for divided tensors")[0]:
        context.set_mode(Level.WEIGHTS, None)
        return None
    return fsdp_of(context) or join_fsdp(patches, context, mesh, is_needed=True)
