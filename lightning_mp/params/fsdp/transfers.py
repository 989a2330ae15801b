"""The collectives on one divided tensor, over the data axis. Each returns a function that waits for its result."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_mp.comm.transports.base import HALVES
from lightning_mp.params.fsdp.shards import parted
from lightning_mp.tensor.placement import Shard
from lightning_mp.tensor.redistribute import lies_by_rank, start_all_gather, start_reduce_scatter
from lightning_mp.tensor.sharded import memory_order


class Route:
    """For a tensor whose share has this `shape`. A weight travels thrice in each step, so this is worked out once."""

    def __init__(self, shape: torch.Size, stored: Shard, label: str) -> None:
        shares = parted(stored)[1]
        assert shares is not None
        self._shares, self._sizes, self._counts = shares, shares.shape_of(shape), shares.elements(shape)
        self._lies_by_rank = lies_by_rank(self._sizes, shares)
        self._gathering, self._averaging = f"gathering {label} from the replicas", f"averaging the gradient of {label}"

    def start_gathering(self, local: Tensor, dtype: torch.dtype | None) -> Callable[[], Tensor]:
        """The result is the replica's slice."""
        order = None if local.is_contiguous() else memory_order(local, self._shares.axis)
        share = local.detach() if dtype is None else local.detach().to(dtype)
        if order is not None or not self._lies_by_rank:
            return start_all_gather(share, self._shares, self._gathering, order)
        wait = self._shares.group.start_all_gather(share, self._counts, self._gathering)
        return lambda: wait().view(self._sizes)

    def start_averaging(self, gradient: Tensor | None, local: Tensor) -> Callable[[], Tensor]:
        """The result is this rank's share of the mean of the replicas' gradients of the slice. None counts as zeros."""
        replicas, may_overflow = self._shares.group.size, local.dtype in HALVES
        if gradient is None:
            gradient = local.new_zeros(self._sizes)
        wait = start_reduce_scatter(gradient / replicas if may_overflow else gradient, self._shares, self._averaging)

        def mean() -> Tensor:
            share = wait() if may_overflow else wait().div_(replicas)
            return share if local.is_contiguous() else torch.empty_like(local, requires_grad=False).copy_(share)

        return mean
