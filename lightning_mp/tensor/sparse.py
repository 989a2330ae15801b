"""Sparse gradients of a table that is cut by features.

Such a gradient has only the rows that a step has read, so every rank keeps all of it, as an ordinary tensor. Whatever
an optimizer does with it then works as on one device. Only autograd ever sees a sparse slice.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from lightning_mp._compat.tensors import entries_of
from lightning_mp.tensor.placement import Replicate, Shard
from lightning_mp.tensor.redistribute import TAKES_SPARSE, redistribute, tracked


def gathered(local: Tensor, sharding: Shard, tag: str) -> Tensor:
    """From a sparse slice that is cut along a dense axis. All ranks' slices must have the same indices."""
    local = local.coalesce() if tracked(local) else local  # only then have its values a gradient
    indices, values = (local.indices(), local.values()) if local.is_coalesced() else entries_of(local)
    of_values = sharding._replace(axis=sharding.axis - local.sparse_dim() + 1)
    values, shape = redistribute(values, of_values, Replicate(sharding.group), tag), sharding.shape_of(local.shape)
    return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=local.is_coalesced(), check_invariants=False)


def allow(table: Any) -> None:
    """From now on this `ShardedParameter` takes sparse gradients, until it is cut anew. Not after `forbid`."""
    local, owner = table.local, weakref.ref(table)
    if TAKES_SPARSE not in vars(local) and table.sharding.axis == 1:
        wanted, vars(local)[TAKES_SPARSE] = local.requires_grad, True
        local.requires_grad_().register_post_accumulate_grad_hook(lambda _: settle(owner()))
        local.requires_grad_(wanted)


def is_allowed(table: Any) -> bool:
    return getattr(getattr(table, "local", None), TAKES_SPARSE, False)


def forbid(local: Tensor) -> None:
    """For a slice whose gradient the replicas average as a dense one."""
    vars(local)[TAKES_SPARSE] = False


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
