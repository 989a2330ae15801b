"""Sparse gradients of a table that is cut by features.

Such a gradient has only the rows that a step has read, so every rank keeps all of it, as an ordinary tensor. Whatever
an optimizer does with it then works as on one device. Only autograd ever sees a sparse slice.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from lightning_mp.tensor.placement import Replicate, Shard
from lightning_mp.tensor.redistribute import redistribute

_ALLOWED = "_lightning_mp_takes_sparse_gradients"


def gathered(local: Tensor, sharding: Shard, tag: str) -> Tensor:
    """From a sparse slice that is cut along a dense axis. All ranks' slices must have the same indices."""
    local, of_values = local.coalesce(), sharding._replace(axis=sharding.axis - local.sparse_dim() + 1)
    values = redistribute(local.values(), of_values, Replicate(sharding.group), tag)
    shape = sharding.shape_of(local.shape)
    return torch.sparse_coo_tensor(local.indices(), values, shape, is_coalesced=True, check_invariants=False)


def allow(table: Any) -> None:
    """From now on this `ShardedParameter` takes sparse gradients, until it is cut anew."""
    local, owner = table.local, weakref.ref(table)
    if not is_allowed(table) and table.sharding.axis == 1:
        wanted, vars(local)[_ALLOWED] = local.requires_grad, True
        local.requires_grad_().register_post_accumulate_grad_hook(lambda _: settle(owner()))
        local.requires_grad_(wanted)


def is_allowed(table: Any) -> bool:
    return _ALLOWED in vars(getattr(table, "local", table))


def settle(table: Any) -> None:
    """Join what a backward pass has left in the slice with the table's `sparse_grad`. The sum is dense if that is."""
    if table is None or (new := table.local.grad) is None:
        return
    before = table.sparse_grad
    if new.is_sparse:
        whole = gathered(new, table.sharding, f"the gradient of {table.label}")
        table.local.grad, table.sparse_grad = None, whole if before is None else before + whole
    elif before is not None:
        table.local.grad, table.sparse_grad = new + table.sharding.take(before), None
