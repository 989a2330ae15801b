"""The collectives on one divided tensor, over the data axis. Each returns a function that waits for its result."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_mp.comm.transports.base import HALVES
from lightning_mp.tensor.divided.shares import parted
from lightning_mp.tensor.placement import Shard
from lightning_mp.tensor.redistribute import start_all_gather, start_reduce_scatter
from lightning_mp.tensor.sharded import memory_order


def _shares(stored: Shard) -> Shard:
    shares = parted(stored)[1]
    assert shares is not None
    return shares


def start_gathering(local: Tensor, stored: Shard, dtype: torch.dtype | None, label: str) -> Callable[[], Tensor]:
    """The result is the replica's slice."""
    order = None if local.is_contiguous() else memory_order(local, stored.axis)
    return start_all_gather(local.detach().to(dtype), _shares(stored), f"gathering {label} from the replicas", order)


def start_averaging(gradient: Tensor | None, local: Tensor, stored: Shard, label: str) -> Callable[[], Tensor]:
    """The result is this rank's share of the mean of the replicas' gradients of the slice. None counts as zeros."""
    shares = _shares(stored)
    replicas, may_overflow = shares.group.size, local.dtype in HALVES
    if gradient is None:
        gradient = local.new_zeros(shares.shape_of(local.shape))
    wait = start_reduce_scatter(
        gradient / replicas if may_overflow else gradient, shares, f"averaging the gradient of {label}"
    )

    def mean() -> Tensor:
        share = wait() if may_overflow else wait().div_(replicas)
        return share if local.is_contiguous() else torch.empty_like(local, requires_grad=False).copy_(share)

    return mean
