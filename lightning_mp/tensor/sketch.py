"""A whole tensor that meets a sharded one must be the same on all ranks. Sketches show cheaply whether it is."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_mp.comm.group import Group
from lightning_mp.comm.roll_call import differ

_PROJECTIONS = 4


class Sketch(NamedTuple):
    """A few signed sums of a tensor, and its norm. Any other value or order of its elements changes the sums."""

    user: str  # the label of the sharded tensor that it met
    sums: Tensor


@torch.no_grad()
def sketch(user: str, tensor: Tensor) -> Sketch:
    tensor = tensor.detach()  # from a tangent too
    x = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else torch.atleast_1d(tensor)
    with torch.autocast(x.device.type, enabled=False):
        if x.is_floating_point():  # a mask's infinities, or its huge numbers, would drown all else
            x = x.float().nan_to_num(0, 1e4, -1e4).clamp_(-1e30, 1e30).asinh_()
        else:  # an index that is off by one matters as much as any other
            x = (x.long() * 40_503 % 65_521).float()
        x = x.reshape(-1, x.shape[-1])
        stream = torch.Generator().manual_seed(0)
        rows, columns = (
            torch.randn(n, _PROJECTIONS, generator=stream, dtype=x.dtype, device="cpu").to(x.device) for n in x.shape
        )
        return Sketch(user, torch.cat([(x @ columns * rows).sum(0), x.norm()[None]]))


def check_agreement(sketches: list[Sketch], group: Group) -> None:
    """Collective."""
    first, *others = group.gather_objects([each.sums.tolist() for each in sketches], "comparing the first step")
    for theirs in others:
        for each, expected, found in zip(sketches, first, theirs):
            if differ(expected, found, each.sums.is_cpu):
                raise RuntimeError(
                    f"The ranks of one replica gave {each.user} different inputs, so its result would be wrong. The "
                    "step depends on something of the process's own, such as the rank, the order of a set or an "
                    "unseeded generator. Use `trainer.strategy.data_parallel_rank` in place of the rank, sort the set, "
                    "and seed the generator."
                )
