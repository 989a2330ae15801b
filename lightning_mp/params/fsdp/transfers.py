"""The all-gather and the reduce-scatter of one FSDP-sharded tensor, over the data axis."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_mp.comm.transports.base import HALVES
from lightning_mp.params.placement import split_by_axis
from lightning_mp.tensor.placement import Shard
from lightning_mp.tensor.redistribute import lies_by_rank, start_all_gather, start_reduce_scatter
from lightning_mp.tensor.sharded import memory_order


class Route:
    """The sizes for the collectives on a local shard of this `shape`. They are computed once, and used in each step."""

    def __init__(self, shape: torch.Size, stored: Shard, label: str) -> None:
        placement = split_by_axis(stored)[1]
        assert placement is not None
        self._placement, self._sizes, self._counts = placement, placement.shape_of(shape), placement.elements(shape)
        self._lies_by_rank = lies_by_rank(self._sizes, placement)
        self._gathering, self._averaging = f"gathering {label} from the replicas", f"averaging the gradient of {label}"

    def start_gathering(self, local: Tensor, dtype: torch.dtype | None) -> Callable[[], Tensor]:
        """Starts the all-gather, in `dtype` if one is given. Returns a function that waits for the result."""
        order = None if local.is_contiguous() else memory_order(local, self._placement.axis)
        shard = local.detach() if dtype is None else local.detach().to(dtype)
        if order is not None or not self._lies_by_rank:
            return start_all_gather(shard, self._placement, self._gathering, order)
        wait = self._placement.group.start_all_gather(shard, self._counts, self._gathering)
        return lambda: wait().view(self._sizes)

    def start_averaging(self, gradient: Tensor | None, local: Tensor) -> Callable[[], Tensor]:
        """Starts the reduce-scatter, with zeros for None. Returns a function that waits for this shard of the mean."""
        replicas, may_overflow = self._placement.group.size, local.dtype in HALVES
        if gradient is None:
            gradient = local.new_zeros(self._sizes)
        wait = start_reduce_scatter(gradient / replicas if may_overflow else gradient, self._placement, self._averaging)

        def mean() -> Tensor:
            shard = wait() if may_overflow else wait().div_(replicas)
            return shard if local.is_contiguous() else torch.empty_like(local, requires_grad=False).copy_(shard)

        return mean
