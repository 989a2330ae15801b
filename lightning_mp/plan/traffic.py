"""Counts the elements that a sharded layer sends in one step."""

import math

from lightning_mp.plan.trace import Use
from lightning_mp.tensor.cut import aligned_sizes

LATENCY = 4096  # Starting a collective takes about as long as sending so many elements.


def linear_traffic(style: str, batch_size: int, in_features: int, out_features: int, ranks: int) -> int:
    """Returns the elements that one rank contributes, forward and backward, for a layer without a partner.

    `style` is "row", "column" or "data". With uneven shards, the rank is the one with the largest.
    """
    if style not in ("row", "column", "data"):
        raise ValueError(f"style must be 'row', 'column' or 'data', not {style!r}.")
    sizes = {"batch_size": batch_size, "in_features": in_features, "out_features": out_features, "ranks": ranks}
    for name, size in sizes.items():
        if not size >= 1 or size != int(size):
            raise ValueError(f"{name} must be a whole number of at least 1, not {size!r}.")
    if ranks == 1:
        return 0
    if style == "data":
        return in_features * out_features
    summed, stacked = (out_features, in_features) if style == "row" else (in_features, out_features)
    return batch_size * (summed + max(aligned_sizes(int(stacked), int(ranks))))


def collectives(use: Use, style: str, ranks: int, paired: bool, readers: float) -> list[tuple[float, float]]:
    """Returns (how many, elements in each) for the collectives of one use of a layer, forward and backward.

    `style` is "column", "row" or "groups". A paired layer leaves out the all-gather between itself and its partner.
    The `readers` are the column layers with the same input, for which one all-reduce of its gradient suffices.
    """
    inputs, outputs = math.prod(use.x.shape), math.prod(use.y.shape)
    gather_output = (not paired, outputs / ranks)
    gather_input_gradient = (use.needs_grad and not paired, inputs / ranks)
    if style == "groups":  # Each rank has entire groups of a convolution, so nothing is summed.
        return [gather_output, gather_input_gradient]
    if style == "column":
        return [(use.needs_grad / readers, inputs), gather_output]
    return [(1, outputs), gather_input_gradient]
