"""A placement says how each rank's local tensor relates to the full tensor, within one group."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from lightning_mp.comm.group import Group
from lightning_mp.comm.transports.base import Sizes
from lightning_mp.tensor import cut as cuts
from lightning_mp.tensor.cut import Cut


@dataclass(frozen=True, slots=True)
class Replicate:
    """Every rank has the full value and does the same with it, so every rank gets the full gradient too."""

    group: Group


@dataclass(frozen=True, slots=True)
class Copied:
    """Every rank has the full value but uses it differently, so the gradients are partial sums.

    This is Megatron's `f`.
    """

    group: Group


@dataclass(frozen=True, slots=True)
class Partial:
    """The value is the sum of the ranks' tensors, as after the product of a row-parallel layer."""

    group: Group


class Shard(NamedTuple):
    """Each rank has the indices of `axis` that `cut` assigns to it."""

    group: Group
    axis: int
    cut: Cut

    def take(self, full: Tensor) -> Tensor:
        return self.cut.take(full, self.axis, self.group.rank)

    def shape_of(self, shape: Sequence[int], rank: int | None = None) -> list[int]:
        """Returns `shape` with the sharded axis at its full size, or at the size of `rank`'s shard."""
        sizes = list(shape)
        sizes[self.axis] = self.cut.size if rank is None else self.cut.counts[rank]
        return sizes

    def elements(self, shape: Sequence[int]) -> Sizes:
        """Returns the number of elements in each rank's shard."""
        others = list(shape)
        del others[self.axis]
        return cuts.elements(self.cut, math.prod(others))


Placement = Replicate | Copied | Partial | Shard


def of_gradient(placement: Placement) -> Placement:
    """Returns the placement of the gradient of a value that has the given placement."""
    if isinstance(placement, Copied):
        return Partial(placement.group)
    return Copied(placement.group) if isinstance(placement, Partial) else placement
