"""Sends the slices of one tensor to one rank."""

import math

import torch
from torch import Tensor

from lightning_mp.tensor.placement import Shard
from lightning_mp.tensor.redistribute import gather, lies_by_rank

_PIECE_BYTES = 4 << 20  # what the receiver holds beside the whole, while it puts slices in their places


def send_slices(local: Tensor, shard: Shard, receiver: int, order: tuple[int, ...] | None, tag: str) -> Tensor | None:
    """Collective. `receiver` gets the whole tensor, with its axes in `order`, and the others None."""
    sizes = shard.shape_of(local.shape)
    others = [axis for axis in range(local.ndim) if axis != shard.axis]
    if not others or not math.prod(sizes) or (order is None and lies_by_rank(sizes, shard)):
        return gather(local, shard, tag, receiver)
    axis, whole = max(others, key=sizes.__getitem__), None
    if shard.group.rank == receiver:
        layout = order or tuple(range(local.ndim))
        whole = torch.empty_permuted(sizes, layout, dtype=local.dtype, device=local.device)
    step = max(_PIECE_BYTES * sizes[axis] // (math.prod(sizes) * local.itemsize), 1)
    for number, piece in enumerate(local.split(step, axis)):
        gathered = gather(piece, shard, tag, receiver)
        if whole is not None and gathered is not None:
            whole.narrow(axis, number * step, piece.shape[axis]).copy_(gathered)
    return whole
