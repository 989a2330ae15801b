"""Leads module calls, backward passes and the user's own collectives through the gate."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lightning_mp._compat.accumulators import replace_gradient_edges
from lightning_mp._compat.autograd import around_backward_passes
from lightning_mp._compat.distributed import around_collectives, before_new_groups
from lightning_mp._compat.modules import around_module_calls
from lightning_mp._compat.patches import Patches
from lightning_mp.comm import call_sites
from lightning_mp.params.weight_store import store_of
from lightning_mp.run.solo.gate import Gate
from lightning_mp.tensor.accumulators import parameter_of
from lightning_mp.tensor.context import context_of
from lightning_mp.tensor.mode import Turn

CALLS_USER_CODE = True  # See `tensor/compiled/recording.py`.


def lead_to_gate(patches: Patches, gate: Gate, before_backward: Callable[[], None]) -> None:
    """Installs the patches. `before_backward` is called before each backward pass that the ranks run in lockstep."""
    context = context_of(gate.mesh.model)

    def calling(call: Callable) -> Callable:
        def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or context.undecided is not gate:
                return call(module, *args, **kwargs)
            return gate.call_module(call, module, args, kwargs)

        return call_module

    def backward(run: Callable[[], Any], outputs: Any) -> Any:
        if context.undecided is not gate:
            return run()
        return gate.decide(partial(checked, run), "backward", outputs, Turn.GRADIENT)

    def checked(run: Callable[[], Any]) -> Any:
        if gate.in_lockstep:
            before_backward()
        else:
            gate.reader.gradient_call_site = call_sites.users_call_site()
        return run()

    def collective(run: Callable, name: str, group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        store = store_of(context)
        if (store.is_in_step or not gate.all_in_lockstep) and not _is_called_by_a_transport():
            tag, ranks, mesh = f"torch.distributed's {name}", dist.get_process_group_ranks(group), gate.mesh
            if not gate.all_in_lockstep:
                gate.wait_for_ranks(tag, ranks)
            elif set(ranks).issuperset(range(mesh.model.rank, mesh.world.size, mesh.model.size)):
                store.wait_for_replicas(tag)
        return run(group, *args, **kwargs)

    def new_group() -> None:
        if not gate.in_lockstep:
            gate.wait_for_ranks("torch.distributed's new_group", range(gate.mesh.world.size))

    before_new_groups(patches, new_group)
    if gate.mesh.model.size > 1 or store_of(context).spans_replicas:
        around_module_calls(patches, calling)
        around_backward_passes(patches, backward)
        replace_gradient_edges(patches, partial(parameter_of, context))
    around_collectives(patches, collective)


def _is_called_by_a_transport() -> bool:
    """Returns whether the collective is one of this package's, which has already passed the gate."""
    return any(
        str(frame.f_globals.get("__name__")).startswith("lightning_mp.comm.transports") for frame in call_sites.stack()
    )
