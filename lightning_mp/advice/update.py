"""The optimizers' part of a dry run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from lightning_mp.advice.meter import Footprint, Meter, Work
from lightning_mp.params.optimizer import updates
from lightning_mp.tensor.containers import tensors_in
from lightning_mp.tensor.sharded import local_tensor


@dataclass
class Update:
    """What the first rank does and holds. Sizes are in bytes."""

    work: Work = field(default_factory=Work)
    state: list[int] = field(default_factory=list)  # for each parameter
    temporaries: int = 0
    listed: int = 0  # the weights that a GPU updates all at once, with a temporary for each


def update_by(optimizers: Sequence[Any], meter: Meter) -> Update:
    """It uses them up."""
    update = Update()
    meter.work = update.work
    for optimizer in optimizers:
        is_elementwise, before = type(optimizer) in updates.ELEMENTWISE, update.work.bytes
        for group in optimizer.param_groups:
            if is_elementwise:
                group["params"] = list(map(local_tensor, group["params"]))
            if is_elementwise and not group.get("fused") and group.get("foreach") is not False:
                update.listed += sum(p.nbytes for p in group["params"] if p.grad is not None)
            if group.get("fused"):  # the meta device has no such kernel
                group["fused"] = None
        meter.footprint = footprint = Footprint()
        with meter:
            optimizer.step()
        if not is_elementwise:  # those are fused on a CPU, or work in small pieces
            update.temporaries = max(update.temporaries, footprint.take_peak() - footprint.held)
        if all(updates.leaves_kernel_open(optimizer, group) for group in optimizer.param_groups):
            update.work.fusable_bytes += update.work.bytes - before
        update.state += [sum(local_tensor(t).nbytes for t in tensors_in(state)) for state in optimizer.state.values()]
    return update
