"""The strategy's collectives on values. They run over the replicas, so that each sample counts once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_mp.comm.group import Group
from lightning_mp.tensor.cut import even
from lightning_mp.tensor.placement import Copied, Shard
from lightning_mp.tensor.redistribute import redistribute
from lightning_mp.tensor.sharded import full_tensor


def reduce(tensor: Tensor, replicas: Group, reduce_op: Any, lightnings: Callable) -> Tensor:
    """`lightnings` is `DDPStrategy.reduce`, for the cases that are no plain sum or mean."""
    tensor, tag = full_tensor(tensor, "strategy.reduce"), "a value logged with sync_dist=True"
    if replicas.size == 1:
        return tensor
    is_real = tensor.is_floating_point() or tensor.dtype in (torch.int32, torch.int64)
    if reduce_op in ("mean", "avg", "sum") and is_real and tensor.is_contiguous():
        total = replicas.all_reduce(tensor.detach(), tag)
        if reduce_op != "sum":  # the mean of integers is an integer, as under DDP
            total.div_(replicas.size, rounding_mode=None if total.is_floating_point() else "trunc")
        return tensor
    replicas.meet(tag)
    return lightnings(tensor, replicas.process_group, reduce_op)


def all_gather(tensor: Tensor, replicas: Group, sync_grads: bool) -> Tensor:
    """With one replica the tensor is returned as it is, as on one device."""
    tensor = full_tensor(tensor, "all_gather")
    if replicas.size == 1:
        return tensor
    tensor = tensor if sync_grads else tensor.detach()
    ranks, tag = Shard(replicas, 0, even(replicas.size, replicas.size)), f"all_gather of {tuple(tensor.shape)}"
    return redistribute(tensor.unsqueeze(0), ranks, Copied(replicas), tag)
