"""How a value lies on the ranks of a group: what each rank's local tensor has to do with the whole."""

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
    """Every rank has the whole value and does the same with it, so every rank gets the whole gradient too."""

    group: Group


@dataclass(frozen=True, slots=True)
class Copied:
    """Every rank has the whole value, and uses it in its own way. So the ranks' gradients are partial sums."""

    group: Group


@dataclass(frozen=True, slots=True)
class Partial:
    """The value is the sum of the ranks' tensors, as after a row layer's product."""

    group: Group


class Shard(NamedTuple):
    """Each rank has the indices of `axis` that `cut` gives it."""

    group: Group
    axis: int
    cut: Cut

    def take(self, whole: Tensor) -> Tensor:
        return self.cut.take(whole, self.axis, self.group.rank)

    def shape_of(self, shape: Sequence[int], rank: int | None = None) -> list[int]:
        """`shape` as a whole tensor has it, or as `rank` stores it."""
        sizes = list(shape)
        sizes[self.axis] = self.cut.size if rank is None else self.cut.counts[rank]
        return sizes

    def elements(self, shape: Sequence[int]) -> Sizes:
        """How many each rank stores."""
        others = list(shape)
        del others[self.axis]
        return cuts.elements(self.cut, math.prod(others))


Placement = Replicate | Copied | Partial | Shard


def of_gradient(placement: Placement) -> Placement:
    """The placement of the gradient of a value that has this one."""
    if isinstance(placement, Copied):
        return Partial(placement.group)
    return Copied(placement.group) if isinstance(placement, Partial) else placement
