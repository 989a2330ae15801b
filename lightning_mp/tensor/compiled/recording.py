"""Tells Dynamo how to treat a sharded tensor, and which of this package's code to skip.

Dynamo starts no graph in this package's functions, nor in those that they call. A module or a package that calls the
user's code sets `CALLS_USER_CODE = True`, so that Dynamo still compiles that code as it would on one device.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from lightning_mp._compat import dynamo
from lightning_mp._compat.dispatch import outside_transforms
from lightning_mp._compat.patches import Patches
from lightning_mp.tensor.compiled.backend import ShardedBackend
from lightning_mp.tensor.context import TORCH_PATCHES
from lightning_mp.tensor.geometry import blank_like
from lightning_mp.tensor.logits.pending import PendingLogits
from lightning_mp.tensor.sharded import (
    ReplicatedView,
    ShardedParameter,
    ShardedTensor,
    full_tensor,
    memory_order,
)


@TORCH_PATCHES.installs
def _install(patches: Patches) -> None:
    dynamo.on_encounter(patches, (ShardedTensor, ShardedParameter, ReplicatedView), _as_ordinary)
    dynamo.on_encounter(patches, (PendingLogits,), _as_built)
    for name, module in list(sys.modules.items()):
        # The app has networks to compile.
        if name.startswith("lightning_mp.") and not name.startswith("lightning_mp.app"):
            dynamo.start_no_graph_in(module, nor_beneath=not _calls_user_code(name))


def _calls_user_code(name: str) -> bool:
    """Returns the module's `CALLS_USER_CODE`, or else that of the nearest package above it."""
    if (own := vars(sys.modules[name]).get("CALLS_USER_CODE")) is not None:
        return own
    return "." in name and _calls_user_code(name.rpartition(".")[0])


def _as_ordinary(encounter: dynamo.Encounter) -> Any:
    value: Any = encounter.value
    encounter.guard(dynamo.SAME_TYPE, "")
    encounter.guard(dynamo.EQUAL, "context.splits_samples")
    local = encounter.part("local")
    if isinstance(value, ReplicatedView):
        encounter.guard(dynamo.EQUAL, "sizes", "dtype")
        shape, order = value.sizes, memory_order(blank_like(value, None), -1)
    else:
        encounter.guard(dynamo.SAME_OBJECT, "sharding.group", "sharding.cut")
        encounter.guard(dynamo.EQUAL, "sharding.axis", "gathers_output", "scatters_output")
        axis = value.sharding.axis
        for size in local.shape if isinstance(value, nn.Parameter) else [local.shape[axis]]:
            int(size)  # converting the size makes it static
        shape, order = value.sharding.shape_of(local.shape), memory_order(value.local, axis)
    with encounter.fake_mode, outside_transforms():
        fake = torch.empty_permuted(shape, order or tuple(range(len(shape))), dtype=value.dtype, device=local.device)
        fake = _in_the_role_of(value, fake)
    encounter.wrap_backend(ShardedBackend)
    return encounter.as_input(fake)


def _as_built(encounter: dynamo.Encounter) -> Any:
    value: Any = encounter.value
    encounter.guard(dynamo.SAME_TYPE, "")
    encounter.guard(dynamo.EQUAL, "is_tracked")
    blank, local = encounter.part("blank"), encounter.part("local")
    with encounter.fake_mode, outside_transforms(), torch.enable_grad():
        fake = torch.empty_strided(blank.shape, blank.stride(), dtype=value.dtype, device=local.device)
        fake = fake.requires_grad_().clone() if value.is_tracked else fake
    encounter.wrap_backend(ShardedBackend)
    return encounter.as_input(fake)


def use_our_backend() -> None:
    """Has the graph that Dynamo is recording go through `ShardedBackend`, even if none of its inputs is sharded."""
    dynamo.at_compile_time(_wrap_backend)


def _wrap_backend(context: Any) -> None:
    dynamo.wrap_backend_at_compile_time(context, ShardedBackend)


def _in_the_role_of(value: Tensor, fake: Tensor) -> Tensor:
    if isinstance(value, nn.Parameter):
        return nn.Parameter(fake, value.requires_grad)
    with torch.enable_grad():
        return fake.requires_grad_(value.requires_grad) if value.is_leaf else fake.requires_grad_().clone()


torch.compiler.allow_in_graph(full_tensor)
