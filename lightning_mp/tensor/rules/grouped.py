"""Grouped products, in which each run of rows has its own matrix: how a mixture of experts runs its experts."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from lightning_mp._compat.operators import grouped_mm
from lightning_mp.tensor import joint_sums
from lightning_mp.tensor.descriptions import Call, Reading, rule
from lightning_mp.tensor.placement import Copied, Shard
from lightning_mp.tensor.products import sum_in_order
from lightning_mp.tensor.sharded import ShardedTensor, full_tensor, to_local, wrap

_ALIGNMENT = 16  # bytes, of which the kernel wants its strides to be multiples


@dataclass(slots=True)
class Grouped:
    """Runs of the rows of x (rows, in), each times its own matrix of the weight (groups, in, out)."""

    x: Tensor
    weight: Tensor
    offsets: Tensor

    def readings(self) -> Iterator[Reading]:
        yield Reading(self.x, self.weight, None, 1, 2, [None, None], multiple=_ALIGNMENT // self.weight.itemsize)

    def run(self) -> Any:
        weight = self.weight
        if not isinstance(weight, ShardedTensor) or weight.sharding.axis == 0 or not weight.sharding.cut.complete:
            return NotImplemented
        (group, axis, cut), name = weight.sharding, weight.label
        multiple = _ALIGNMENT // weight.itemsize
        kernel = partial(_padded, multiple) if any(count % multiple for count in cut.counts) else grouped_mm
        offsets, features = full_tensor(self.offsets, name), Shard(group, 1, cut)
        if axis == 1:
            summand = kernel(to_local(self.x, features, f"the input of {name}"), weight.local, offsets)
            return sum_in_order(summand, group, f"the output of {name}")
        x = to_local(self.x, Copied(group), f"the input of {name}", joint_sums.as_layer_input)
        return wrap(kernel(x, weight.local, offsets), features, label=f"the output of {name}")


def _padded(multiple: int, x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    """Runs the kernel on shards of any width. It copies the weight, so the planner avoids it where it can."""
    inputs, outputs = weight.shape[1:]
    weight = F.pad(weight, (0, -outputs % multiple, 0, -inputs % multiple)).contiguous()
    return grouped_mm(F.pad(x, (0, -inputs % multiple)).contiguous(), weight, offsets)[:, :outputs]


@rule(grouped_mm.__name__)
def _grouped(
    call: Call, input: Tensor, mat2: Tensor, offs: Tensor | None = None, bias: Any = None, out_dtype: Any = None
) -> Grouped | None:
    fits = (input.ndim, mat2.ndim) == (2, 3) and input.shape[1] == mat2.shape[1]
    return Grouped(input, mat2, offs) if fits and offs is not None and bias is None and out_dtype is None else None
