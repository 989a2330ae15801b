"""Dry runs: the user's step runs in an isolated fork, with its weights on the meta device.

A dry run takes next to no memory and has no effect that the user can see. Its values are made up, so it may take
another branch than the real step. That can cost speed, but never changes a result.
"""

from collections.abc import Callable
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from lightning_mp._compat.torch_patches import disarm_fork
from lightning_mp.comm.call_sites import aside, explain, users_call_site
from lightning_mp.comm.mesh import Mesh
from lightning_mp.plan.discovery import can_shard
from lightning_mp.plan.isolation import Reply, Unfinished, run_isolated
from lightning_mp.plan.trace import Trace
from lightning_mp.plan.tracer import MOST_EVENTS, Tracer
from lightning_mp.plan.without_values import MetaDevices, MetaKernels, blank_on_meta
from lightning_mp.tensor.containers import tensors_in
from lightning_mp.tensor.context import context_of
from lightning_mp.tensor.mode import Level
from lightning_mp.tensor.parameters import replace
from lightning_mp.tensor.sharded import Proxy
from lightning_mp.tensor.swap import become

_REAL_BYTES = 1 << 20  # Smaller tensors keep their values, since masks and lengths often steer a step.


def dry_run(function: Callable[..., None], seconds: float, temporary: Callable[[], Any] | None = None) -> Any:
    """Calls `run_isolated`, and keeps torch in the fork away from accelerators, other ranks and its thread pool.

    The planner, `advise` and `model_parallel_size="auto"` all run the user's step through this function.
    """

    def in_fork(*args: Any) -> None:
        torch.set_num_threads(1)  # A fork does not inherit the pool's threads.
        with disarm_fork():
            function(*args)

    return run_isolated(in_fork, seconds, temporary)


def trace_ahead(
    module: nn.Module, step: Callable, args: tuple, mesh: Mesh, seconds: float
) -> tuple[Trace | None, str | None]:
    """Traces a dry run of `step(*args)` for at most `seconds`. No other rank takes part.

    Returns the trace as far as it got, and the reason if the step did not finish.
    """
    # The fork cannot read from a device. Only plain containers are searched here, since others may run the user's code.
    on_host = {id(tensor): _placeholder(tensor) for tensor in tensors_in(args) if not tensor.is_cpu}
    weights: list[Tensor] = []  # This keeps the real weights alive, since freeing them might call a device's driver.

    def placeholder(tensor: Tensor) -> Tensor:
        return _placeholder(tensor) if tensor.is_cpu else on_host.get(id(tensor), tensor)

    def in_fork(reply: Reply) -> None:
        tracer = _BoundedTracer(module, reply)
        weights.extend(_move_to_meta(module, mesh))
        try:
            batch = apply_to_collection(args, Tensor, placeholder, allow_frozen=True)
            with MetaKernels(), MetaDevices(), tracer.tracing():
                step(*batch)
        except BaseException as error:
            reply((tracer.trace, explain(error)))
        reply((tracer.trace, None))

    try:
        return dry_run(in_fork, seconds)
    except Unfinished as error:
        return None, str(error)


class _BoundedTracer(Tracer):
    """Ends the dry run once the trace is full, since a loop that waits for some value might never end."""

    def __init__(self, module: nn.Module, reply: Reply) -> None:
        super().__init__(module)
        self._reply = reply

    def __torch_function__(self, *args: Any, **kwargs: Any) -> Any:
        if len(self.trace.events) > MOST_EVENTS:
            self._reply((self.trace, f"it made more than {MOST_EVENTS:,} calls{aside(users_call_site())}"))
        return super().__torch_function__(*args, **kwargs)


def _placeholder(tensor: Tensor) -> Tensor:
    """Returns a copy on the CPU of a small tensor, and a meta tensor for a large one."""
    if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_nested:
        return tensor
    if tensor.nbytes > _REAL_BYTES or tensor.is_meta:
        return blank_on_meta(tensor)
    return tensor.detach().to("cpu", copy=True).requires_grad_(tensor.requires_grad)


def _move_to_meta(module: nn.Module, mesh: Mesh) -> list[Tensor]:
    """Disconnects the fork from the real weights and from the other ranks. Returns the real weights."""
    for group in (mesh.model, mesh.data, mesh.world):
        group.become_fake()
    context_of(mesh.model).set_mode(Level.RANKS, None)
    real = []
    tensors = {id(each): each for each in (*filter(can_shard, module.parameters()), *context_of(mesh.model).live)}
    for tensor in tensors.values():
        real.append((tensor.local if isinstance(tensor, Proxy) else tensor).detach())
        blank = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        if isinstance(tensor, nn.Parameter):
            replace(tensor, blank)
        else:
            become(tensor, blank)
    for buffer in module.buffers():
        if type(buffer) is Tensor and buffer.is_cpu and buffer.layout == torch.strided and buffer.is_shared():
            become(buffer, _placeholder(buffer))  # Shared memory is read-only in the fork.
    return real
