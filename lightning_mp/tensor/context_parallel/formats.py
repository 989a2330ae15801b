"""Gives a rule's result the dtype and the memory order that it has on one device, and so the same on all ranks.

Dropout draws its mask in that order, and it decides which views are possible. A rule that changes a call's arguments
for each rank, or replaces the call, cannot leave it to the local kernel.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_mp._compat.recomputation import unrecorded
from lightning_mp._compat.tensors import looks_channels_last
from lightning_mp.tensor.geometry import Order, blank_like
from lightning_mp.tensor.sharded import ShardedTensor, memory_order


def order_for_kernels(x: ShardedTensor, tag: str) -> Order:
    """Returns the order of a dense tensor that convolutions, norms and their like would treat as they treat `x`.

    They take an input either for channels-last or for contiguous, and go by the strides of all its axes.
    """
    if len(x) == 1 and x.local.stride(0) < max(x.local.stride()):  # `blank_like` does not keep that axis's stride.
        return None
    is_root = not (x.lineage and x.lineage.calls) and min(x.sharding.cut.counts) > 1
    like = x.local if is_root else blank_like(x, tag)
    image = like.unsqueeze(2) if x.ndim == 3 else like
    return (0, *range(2, x.ndim), 1) if looks_channels_last(image) else None


def in_order(tensor: Tensor, order: Order) -> Tensor:
    """Returns the tensor itself if kernels see it in that order, and otherwise a copy."""
    dense = torch.empty_permuted(tensor.shape, order or tuple(range(tensor.ndim)), device="meta")
    has_same_order = memory_order(tensor, -1) == memory_order(dense, -1)
    if has_same_order and looks_channels_last(tensor) == looks_channels_last(dense):
        return tensor
    return tensor.new_empty_strided(tensor.shape, dense.stride()).copy_(tensor)


def conformed(
    result: Tensor, x: ShardedTensor, example: Callable[[Tensor], Tensor], tag: str, whole: int = -1
) -> Tensor:
    """Returns a local result in the format that `example` gives for a small tensor which is laid out as `x` is.

    That has at most two elements along each axis but `whole`.
    """
    shape = [size if axis == whole else min(size, 2) for axis, size in enumerate(x.shape)]
    order = order_for_kernels(x, tag) or tuple(range(x.ndim))
    with torch.no_grad(), unrecorded():
        small = example(torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device).zero_())
    return in_order(result.to(small.dtype), memory_order(small, -1))
