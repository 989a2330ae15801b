"""Sparse gradients of an embedding table that is sharded by features.

Such a gradient has only the rows that a step has read, so every rank keeps all of it, as an ordinary tensor. Whatever
an optimizer does with it then works as on one device. Only autograd ever sees a sparse shard.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from lightning_mp._compat.tensors import entries_of
from lightning_mp.tensor.placement import Replicate, Shard
from lightning_mp.tensor.redistribute import TAKES_SPARSE, redistribute, tracked


def gathered(local: Tensor, sharding: Shard, tag: str) -> Tensor:
    """All-gathers a sparse shard along a dense axis. The shards of all ranks must have the same indices."""
    local = local.coalesce() if tracked(local) else local  # only coalesced values are differentiable
    indices, values = (local.indices(), local.values()) if local.is_coalesced() else entries_of(local)
    of_values = sharding._replace(axis=sharding.axis - local.sparse_dim() + 1)
    values, shape = redistribute(values, of_values, Replicate(sharding.group), tag), sharding.shape_of(local.shape)
    return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=local.is_coalesced(), check_invariants=False)


def allow(table: Any) -> None:
    """Lets a `ShardedParameter` take sparse gradients until it is resharded. It has no effect after `forbid`."""
    local, owner = table.local, weakref.ref(table)
    if TAKES_SPARSE not in vars(local) and table.sharding.axis == 1:
        wanted, vars(local)[TAKES_SPARSE] = local.requires_grad, True
        local.requires_grad_().register_post_accumulate_grad_hook(lambda _: settle(owner()))
        local.requires_grad_(wanted)


def is_allowed(table: Any) -> bool:
    return getattr(getattr(table, "local", None), TAKES_SPARSE, False)


def forbid(local: Tensor) -> None:
    """Keeps a shard's gradient dense, since the replicas average it in a bucket."""
    vars(local)[TAKES_SPARSE] = False


def settle(table: Any) -> None:
    """Adds a new gradient of the shard to the table's `sparse_grad`. If the new one is dense, so is the sum."""
    if table is None or (new := table.local.grad) is None:
        return
    before = table.sparse_grad
    if new.is_sparse:
        full = gathered(new, table.sharding, f"the gradient of {table.label}")
        table.local.grad, table.sparse_grad = None, full if before is None else before + full
    elif before is not None:
        table.local.grad, table.sparse_grad = new + table.sharding.take(before), None
