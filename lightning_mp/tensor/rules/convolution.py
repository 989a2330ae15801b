"""Convolutions and transposed convolutions, sharded by channels."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightning_mp.tensor import cut as cuts
from lightning_mp.tensor import joint_sums
from lightning_mp.tensor.descriptions import Call, Reading, rule
from lightning_mp.tensor.placement import Copied, Shard
from lightning_mp.tensor.products import add_bias, sum_in_order
from lightning_mp.tensor.rules.channels import LEAST_CHANNELS, ByGroups, own_groups
from lightning_mp.tensor.sharded import ShardedTensor, full_tensor, to_local, wrap


@dataclass(slots=True)
class Convolution:
    """A convolution. The weight's first axis has the channels of all groups, and its second those of one group."""

    call: Call
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    groups: int
    out_axis: int  # of the weight: 1 if the convolution is transposed
    convolve: Callable[[Tensor, Tensor, Tensor | None, int], Tensor]  # the same call on other tensors and groups

    @property
    def axis(self) -> int:
        """Returns the axis of the channels in `x` and in the result."""
        return self.x.ndim - self.weight.ndim + 1

    def channels(self, axis: int) -> int:
        """Returns the number of channels, over all groups, that an axis of the weight stands for."""
        return self.weight.shape[axis] * (self.groups if axis else 1)

    def readings(self) -> Iterator[Reading]:
        x, axes, channels = self.x, (1 - self.out_axis, self.out_axis), self.axis - self.x.ndim
        yield Reading(x, self.weight, self.bias, *axes, [None] * x.ndim, channels, channels, self.groups)

    def by_groups(self) -> ByGroups:
        """Describes the call for ranks that each have complete groups, and so need no collective."""

        def compute(x: Tensor, weights: list[Any], groups: Shard) -> Tensor:
            return self.convolve(x, weights[0], weights[1], own_groups(groups))

        return ByGroups(self.call, self.x, self.axis, self.groups, [self.weight, self.bias], compute)

    def run(self) -> Any:
        weight = self.weight
        if not isinstance(weight, ShardedTensor) or (weight.sharding.axis == 0 and self.groups > 1):
            y = self.by_groups().run()
        elif weight.sharding.axis > 1 or min(weight.sharding.cut.counts) < LEAST_CHANNELS:
            return NotImplemented
        else:
            channels = Shard(weight.sharding.group, self.axis, cuts.tiled(weight.sharding.cut, self.groups))
            y = (self._column if weight.sharding.axis == self.out_axis else self._row)(weight, channels)
        gathers = y is not NotImplemented and isinstance(weight, ShardedTensor) and weight.gathers_output
        return full_tensor(y, "the next layer") if gathers else y

    def _column(self, weight: ShardedTensor, channels: Shard) -> Tensor:
        name, bias = weight.label, self.bias
        x = to_local(self.x, Copied(channels.group), f"the input of {name}", joint_sums.as_layer_input)
        if bias is not None:
            bias = to_local(bias, channels._replace(axis=0), f"the bias of {name}", joint_sums.in_bucket)
        return wrap(self.convolve(x, weight.local, bias, self.groups), channels, label=f"the output of {name}")

    def _row(self, weight: ShardedTensor, channels: Shard) -> Tensor:
        name = weight.label
        y = self.convolve(to_local(self.x, channels, f"the input of {name}"), weight.local, None, self.groups)
        y = sum_in_order(y, channels.group, f"the output of {name}")
        return y if self.bias is None else add_bias(y, full_tensor(self.bias, name).view(-1, *[1] * (weight.ndim - 2)))


def _if_it_fits(conv: Convolution) -> Convolution | None:
    x, weight, bias = conv.x, conv.weight, conv.bias
    fits = conv.axis in (0, 1) and conv.groups > 0 and weight.shape[0] % conv.groups == 0
    fits = fits and x.shape[conv.axis] == conv.channels(1 - conv.out_axis)
    return conv if fits and (bias is None or bias.shape == (conv.channels(conv.out_axis),)) else None


@rule("conv1d conv2d conv3d")
def _convolution(
    call: Call,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Convolution | None:
    def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> Tensor:
        return call.func(x, weight, bias, stride, padding, dilation, groups)

    return _if_it_fits(Convolution(call, input, weight, bias, groups, 0, convolve))


@rule("conv_transpose1d conv_transpose2d conv_transpose3d")
def _transposed(
    call: Call,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Convolution | None:
    def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> Tensor:
        return call.func(x, weight, bias, stride, padding, output_padding, groups, dilation)

    return _if_it_fits(Convolution(call, input, weight, bias, groups, 1, convolve))
