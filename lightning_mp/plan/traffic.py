"""What a dense layer sends in one step."""

import math

from lightning_mp.plan.trace import Use
from lightning_mp.tensor.cut import aligned_sizes

LATENCY = 4096  # the elements that take as long to send as a collective takes to start


def linear_traffic(style: str, batch_size: int, in_features: int, out_features: int, ranks: int) -> int:
    """Elements that one rank contributes, forward and backward, for a layer without a partner.

    `style` is "row", "column" or "data". With uneven slices it is the rank with the largest.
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


def messages_by_groups(use: Use, ranks: int, paired: bool) -> list[tuple[float, float]]:
    """`messages` for a convolution of which each rank has whole groups. It sums nothing."""
    inputs, outputs = math.prod(use.x_shape), math.prod(use.y_shape)
    return [] if paired else [(1, outputs / ranks), (use.needs_grad, inputs / ranks)]


def messages(use: Use, axis: int, ranks: int, paired: bool, readers: float) -> list[tuple[float, float]]:
    """The number of each collective of a use, and its elements. Column layers that read one input share its sum."""
    inputs, outputs = math.prod(use.x_shape), math.prod(use.y_shape)
    if axis == use.outputs.axis:
        return [(use.needs_grad / readers, inputs), (not paired, outputs / ranks)]
    return [(1, outputs), (use.needs_grad and not paired, inputs / ranks)]
