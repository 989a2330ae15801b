"""Measures the optimizer step of a dry run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from lightning_mp.advice.meter import Footprint, Meter, Work
from lightning_mp.params.optimizer import updates
from lightning_mp.tensor.containers import tensors_in
from lightning_mp.tensor.sharded import local_tensor


@dataclass
class Update:
    """What the first rank computes and stores in the optimizer step. Sizes are in bytes."""

    work: Work = field(default_factory=Work)
    state: list[int] = field(default_factory=list)  # The size of each parameter's state.
    temporaries: int = 0
    foreach_bytes: int = 0  # The weights that a GPU updates in one foreach call, with a temporary for each.


def measure_update(optimizers: Sequence[Any], meter: Meter) -> Update:
    """Steps each optimizer under `meter`. It edits their parameter groups, so they cannot be used afterwards."""
    update = Update()
    meter.work = update.work
    for optimizer in optimizers:
        is_elementwise, before = type(optimizer) in updates.ELEMENTWISE, update.work.bytes
        for group in optimizer.param_groups:
            if is_elementwise:
                group["params"] = list(map(local_tensor, group["params"]))
            if is_elementwise and not group.get("fused") and group.get("foreach") is not False:
                update.foreach_bytes += sum(p.nbytes for p in group["params"] if p.grad is not None)
            if group.get("fused"):  # The meta device has no fused kernels.
                group["fused"] = None
        meter.footprint = footprint = Footprint()
        with meter:
            optimizer.step()
        if not is_elementwise:  # Elementwise optimizers are fused on a CPU, or work in small pieces.
            update.temporaries = max(update.temporaries, footprint.take_peak() - footprint.held)
        if all(updates.leaves_kernel_open(optimizer, group) for group in optimizer.param_groups):
            update.work.fusable_bytes += update.work.bytes - before
        update.state += [sum(local_tensor(t).nbytes for t in tensors_in(state)) for state in optimizer.state.values()]
    return update
