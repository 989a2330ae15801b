"""Counter-based random numbers: each element's value is a function of a key and of its index in the full tensor.

A rank can therefore compute any shard of a tensor, at a cost that follows the size of that shard. Tiles with a
`torch.Generator` each would not do: a shard may be narrower than any tile that is worth seeding, and the CPU generator
reads only 32 bits of its seed. The hash is SplitMix64, whose stream is used at the offset that the key gives.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_STEP, _FIRST_FACTOR, _SECOND_FACTOR = map(np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
_CHUNK = 1 << 15  # elements, so that the temporaries stay in a core's cache


class Distribution(NamedTuple):
    """`transform` turns float64 numbers that are uniform in (-1, 1) into samples, in place. Those are then clamped."""

    transform: Callable[[Tensor], Tensor]
    low: float = -math.inf
    high: float = math.inf


def uniform(dtype: torch.dtype, low: float = 0.0, high: float = 1.0) -> Distribution:
    """Returns a uniform distribution. As in torch, rounding to `dtype` never gives `high`."""
    ends = torch.tensor([low, high], dtype=dtype, device="cpu")
    below = ends[1].nextafter(ends[0]).item()
    return Distribution(lambda x: x.mul_((high - low) / 2).add_((high + low) / 2), high=below)


def normal(mean: float = 0.0, std: float = 1.0) -> Distribution:
    return Distribution(lambda x: x.erfinv_().mul_(std * math.sqrt(2)).add_(mean))


def truncated_normal(mean: float, std: float, low: float, high: float) -> Distribution | None:
    """Returns None for an interval so far out in a tail that the inverse of the distribution function is imprecise."""
    start, stop = (math.erf((end - mean) / (std * math.sqrt(2))) for end in (low, high))
    if stop - start < 1e-6:
        return None
    within, widen = uniform(torch.float64, start, stop).transform, normal(mean, std).transform
    return Distribution(lambda x: widen(within(x)), low, high)


def new_key(generator: torch.Generator | None) -> np.ndarray:
    """Draws a key of 126 random bits. So the generator advances by the same amount for a tensor of any size."""
    return torch.empty(2, dtype=torch.int64, device="cpu").random_(generator=generator).numpy().view(np.uint64)


def fill(shard: Tensor, offsets: Sequence[np.ndarray], key: np.ndarray, distribution: Distribution) -> None:
    """Fills a shard, whose element `[i, j]` has the index `offsets[0][i] + offsets[1][j]` in the flat full tensor."""
    if shard.numel() > _CHUNK:
        axis = next(axis for axis, size in enumerate(shard.shape) if size > 1)
        length = max(_CHUNK * shard.shape[axis] // shard.numel(), 1)
        for start in range(0, shard.shape[axis], length):
            own = offsets[axis][start : start + length]
            fill(shard.narrow(axis, start, len(own)), [*offsets[:axis], own, *offsets[axis + 1 :]], key, distribution)
    elif shard.numel():
        counters = reduce(np.add.outer, [each.astype(np.uint64) * _STEP for each in offsets], key[:1])
        values = distribution.transform(_hashed(counters, key[1]))
        shard.copy_(values.clamp_(distribution.low, distribution.high).view(shard.shape))


def _hashed(x: np.ndarray, salt: np.uint64) -> Tensor:
    """Hashes counters to numbers that are uniform in (-1, 1). The salt decorrelates tensors whose counters overlap."""
    x ^= x >> np.uint64(30)
    x *= _FIRST_FACTOR
    x ^= salt
    x ^= x >> np.uint64(27)
    x *= _SECOND_FACTOR
    x ^= x >> np.uint64(31)
    odd = x.view(np.int64) >> 11 | 1  # 53 bits, symmetric about zero
    return torch.from_numpy(odd * 2.0**-52)
