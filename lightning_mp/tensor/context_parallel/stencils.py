"""Calls in which each output depends on a few neighbouring inputs. A rank fetches those of its outputs: a halo."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_mp.tensor import cut as cuts
from lightning_mp.tensor import ranges
from lightning_mp.tensor.context_parallel.formats import conformed, in_order, order_for_kernels
from lightning_mp.tensor.context_parallel.moving import (
    Moved,
    evenly,
    is_long,
    long_axis,
    resharded,
    whole,
)
from lightning_mp.tensor.context_parallel.rebuilding import without_saving
from lightning_mp.tensor.context_parallel.rules import is_split_along, sample_rule
from lightning_mp.tensor.cut import Cut
from lightning_mp.tensor.descriptions import Aligned, Call, Composite, Description, describe
from lightning_mp.tensor.fallback import name_of
from lightning_mp.tensor.products import autocast_dtype, autocast_to
from lightning_mp.tensor.rules.axes import listed
from lightning_mp.tensor.rules.channels import pooled_dims
from lightning_mp.tensor.rules.convolution import Convolution
from lightning_mp.tensor.sharded import ShardedTensor, wrap

Span = tuple[int, int]
_MARGINS = {"nearest": 0, "nearest-exact": 0, "linear": 1, "bilinear": 1, "trilinear": 1, "bicubic": 2}


@dataclass(slots=True)
class _Stencil:
    """A call along the split axis of `x`, whose result has `size` indices there."""

    call: Call
    x: ShardedTensor
    size: int
    # For a span of outputs, returns the spans of the inputs, and the number of the first output that these give.
    reach: Callable[[int, int], tuple[Sequence[Span], int]]
    compute: Callable[..., Tensor]  # It takes those inputs, and the weights.
    weights: Sequence[Tensor | None] = ()
    example: Callable[[Tensor], Tensor] | None = None  # See `conformed`.

    def run(self) -> Any:
        (group, axis, _), tag, built = self.x.sharding, name_of(self.call.func), list[Any]()
        output = evenly(group, axis, self.size)
        spans = [each[0] for each in output.cut.ranges]
        reaches = [self.reach(*span) for span in spans]
        route = ranges.route(self.x.sharding, self.x.ndim, tuple(tuple(each) for each, _ in reaches))
        dtype, order = autocast_dtype(self.x) if self.weights else None, order_for_kernels(self.x, tag)
        if route.changes_nothing:
            inputs = in_order(self.x.local, order)
        else:

            def with_halo(shard: Tensor) -> Tensor:
                return ranges.fetch(autocast_to(shard, dtype), route, f"the halo for {tag}", order)

            built.append((inputs := with_halo(self.x.local), self.x.local, with_halo))
        weights = [whole(each, group, f"a weight of {tag}", True, built) for each in self.weights]
        y = without_saving(partial(self.compute, inputs, *weights), built)
        (start, stop), first = spans[group.rank], reaches[group.rank][1]
        if y.shape[axis] != stop - start:
            y = y.narrow(axis, start - first, stop - start).clone()
        y = y if self.example is None else conformed(y, self.x, self.example, tag)
        return wrap(y, output, label=self.x.label)


def _if_long(stencil: _Stencil) -> _Stencil | None:
    group, _, cut = stencil.x.sharding
    return stencil if is_long(stencil.size, group) and ranges.has_few_runs(cut) else None


def _each(value: Any, count: int) -> list[int]:
    """Returns an argument such as `stride` for each of `count` axes."""
    values = list(value) if isinstance(value, (list, tuple)) else [value]
    values = values * count if len(values) == 1 else values
    if len(values) != count:
        raise ValueError("torch will reject it")
    return values


def _with(values: Sequence[int], place: int, value: int) -> list[int]:
    return [value if each == place else other for each, other in enumerate(values)]


def _by_places(rule: Callable[..., _Stencil | None]) -> Callable[..., Description | None]:
    """Makes a convolution's rule of one that needs an input which is split along a spatial axis."""

    def describe_convolution(
        call: Call, input: Any, weight: Tensor, bias: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        usual = describe(call.func, call.args, call.kwargs)
        if not isinstance(usual, Convolution) or not isinstance(input, ShardedTensor):
            return None
        group, axis, _ = input.sharding
        if axis < usual.axis:  # the batch
            operands = call.tensors()
            axes = [[-input.ndim, *[None] * (input.ndim - 1)], *([None] * each.ndim for each in operands[1:])]
            return Moved(call, Aligned(call, operands, axes), is_product=True)
        if axis > usual.axis:
            return rule(call, input, weight, bias, *args, **kwargs)
        if (longest := long_axis(input.shape, range(usual.axis + 1, input.ndim), group)) is None:
            return None
        target = evenly(group, longest, input.shape[longest])
        return Composite(lambda: call.func(resharded(input, target), weight, bias, *args, **kwargs))

    return describe_convolution


@sample_rule("conv1d conv2d conv3d")
@_by_places
def _convolution(
    call: Call,
    x: ShardedTensor,
    weight: Tensor,
    bias: Any,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> _Stencil | None:
    count = weight.ndim - 2
    place, strides, gaps = x.sharding.axis - x.ndim + count, _each(stride, count), _each(dilation, count)
    extents = [gap * (size - 1) + 1 for gap, size in zip(gaps, weight.shape[2:])]
    if padding == "same" and set(strides) == {1}:
        lefts, extra = [(extent - 1) // 2 for extent in extents], [(extent - 1) % 2 for extent in extents]
    else:
        lefts, extra = _each(0 if padding == "valid" else padding, count), [0] * count
    step, left, extent = strides[place], lefts[place], extents[place]
    size = (x.shape[x.sharding.axis] + 2 * left + extra[place] - extent) // step + 1

    def reach(start: int, stop: int) -> tuple[list[Span], int]:
        return [(start * step - left, (stop - 1) * step - left + extent)], start

    def compute(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if any(others := _with(extra, place, 0)):
            inputs = F.pad(inputs, [amount for each in reversed(others) for amount in (0, each)])
        return call.func(inputs, weight, bias, strides, _with(lefts, place, 0), gaps, groups)

    return _if_long(_Stencil(call, x, size, reach, compute, [weight, bias])) if left >= 0 else None


@sample_rule("conv_transpose1d conv_transpose2d conv_transpose3d")
@_by_places
def _transposed(
    call: Call,
    x: ShardedTensor,
    weight: Tensor,
    bias: Any,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> _Stencil | None:
    count = weight.ndim - 2
    place = x.sharding.axis - x.ndim + count
    strides, paddings, extras, gaps = (_each(each, count) for each in (stride, padding, output_padding, dilation))
    step, left, extent = strides[place], paddings[place], gaps[place] * (weight.shape[2 + place] - 1) + 1
    size = (x.shape[x.sharding.axis] - 1) * step - 2 * left + extent + extras[place]

    def reach(start: int, stop: int) -> tuple[list[Span], int]:
        """An input reaches `extent` outputs. Those in the gaps between must be computed too, for their bias."""
        low = min(-((extent - 1 - start - left) // step), (start + left) // step)
        high = max((stop - 1 + left) // step, -((extent - stop - left) // step)) + 1
        return [(low, high)], low * step - left

    def compute(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return call.func(
            inputs, weight, bias, strides, _with(paddings, place, 0), _with(extras, place, 0), groups, gaps
        )

    is_valid = left >= 0 and 0 <= extras[place] < max(step, gaps[place])
    return _if_long(_Stencil(call, x, size, reach, compute, [weight, bias])) if is_valid else None


def _pooling(call: Call, x: Any, kernel: Any, stride: Any, padding: Any, dilation: Any, ceils: bool) -> _Stencil | None:
    """The call keeps its own padding. The outputs that it spoils inside the tensor are dropped."""
    count = pooled_dims(call)
    if not is_split_along(x, range(x.ndim - count, x.ndim)):
        return None
    place, length = x.sharding.axis - x.ndim + count, x.shape[x.sharding.axis]
    width, step, left, gap = (_each(each, count)[place] for each in (kernel, stride or kernel, padding, dilation))
    extent = gap * (width - 1) + 1
    size = (length + 2 * left - extent + (step - 1) * ceils) // step + 1
    size -= ceils and (size - 1) * step >= length + left

    def reach(start: int, stop: int) -> tuple[list[Span], int]:
        first = max(min((start * step - left) // step, (length - extent) // step), 0)
        return [(first * step, min(max((stop - 1) * step - left, first * step) + extent, length))], first

    return _if_long(_Stencil(call, x, size, reach, lambda inputs: call.on([inputs])))


@sample_rule("max_pool1d max_pool2d max_pool3d")
def _max_pool(
    call: Call,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> _Stencil | None:
    return None if return_indices else _pooling(call, input, kernel_size, stride, padding, dilation, ceil_mode)


@sample_rule("avg_pool1d avg_pool2d avg_pool3d")
def _average_pool(
    call: Call,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    *_: Any,
    **__: Any,
) -> _Stencil | None:
    return _pooling(call, input, kernel_size, stride, padding, 1, ceil_mode)


@sample_rule("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d")
def _global_pool(call: Call, input: Tensor, output_size: Any) -> Composite | None:
    count = pooled_dims(call)
    is_global = set(_each(output_size, count)) == {1} and input.ndim - count in (1, 2)

    def mean() -> Tensor:
        dtype = call.on([input.new_zeros([1] * input.ndim)]).dtype  # Autocast may widen it.
        return input.to(dtype).mean(list(range(-count, 0)), keepdim=True)

    return Composite(mean, verbatim=True) if is_global else None


def _enlarged(call: Call, x: ShardedTensor, factor: int, margin: int, compute: Callable) -> _Stencil | None:
    length = x.shape[x.sharding.axis]

    def reach(start: int, stop: int) -> tuple[list[Span], int]:
        low = max(start // factor - margin, 0)
        return [(low, min(math.ceil(stop / factor) + margin, length))], low * factor

    return _if_long(_Stencil(call, x, factor * length, reach, compute))


@sample_rule("interpolate")
def _interpolate(call: Call, input: Any, *, size: Any, scale_factor: Any, mode: str, **options: Any) -> _Stencil | None:
    """Only with a power of two do the coordinates round alike wherever the input starts. Others move the cut."""
    if not is_split_along(input, range(2, input.ndim)) or options.get("align_corners") or options.get("antialias"):
        return None
    axis, count = input.sharding.axis, input.ndim - 2
    factor = _each(scale_factor, count)[axis - 2] if size is None else _each(size, count)[axis - 2] / input.shape[axis]
    if mode not in _MARGINS or factor < 1 or not math.log2(factor).is_integer():
        return None

    def compute(inputs: Tensor) -> Tensor:
        sizes = None if size is None else _with(_each(size, count), axis - 2, int(factor) * inputs.shape[axis])
        return F.interpolate(inputs, sizes, scale_factor, mode, **options)

    return _enlarged(call, input, int(factor), _MARGINS[mode], compute)


@sample_rule("pixel_shuffle pixel_unshuffle")
def _shuffle(call: Call, input: Any, factor: int) -> Description | None:
    if not is_split_along(input, range(input.ndim - 2, input.ndim)):
        return Aligned(call, [input], [[*range(-input.ndim, -3), None, None, None]])
    if call.func is torch.pixel_shuffle:
        return _enlarged(call, input, factor, 0, lambda inputs: call.on([inputs]))
    size, rest = divmod(input.shape[input.sharding.axis], factor or 1)
    stencil = _Stencil(call, input, size, lambda a, b: ([(a * factor, b * factor)], a), lambda x: call.on([x]))
    return None if rest else _if_long(stencil)


def _around(length: int, shift: int, start: int, stop: int) -> tuple[list[Span], int]:
    """Returns the `reach` of outputs that are the inputs `shift` places earlier on a ring."""
    low, high = start - shift, stop - shift
    turns = range(low // length * length, high, length)
    return [(max(low - turn, 0), min(high - turn, length)) for turn in turns], start


@sample_rule("roll")
def _roll(call: Call, input: Any, shifts: Any, dims: Any) -> _Stencil | None:
    axes = listed(dims, input.ndim)
    if not dims and dims != 0 or not is_split_along(input, axes):
        return None
    axis, amounts = input.sharding.axis, list(shifts) if isinstance(shifts, (list, tuple)) else [shifts]
    shift = sum(amount for amount, each in zip(amounts, axes, strict=True) if each == axis)
    others = [amount * (each != axis) for amount, each in zip(amounts, axes)]
    small = [int(amount % max(input.shape[each], 1) > 0) for amount, each in zip(amounts, axes)]
    reach, example = partial(_around, input.shape[axis], shift), partial(torch.roll, shifts=small, dims=axes)
    compute = partial(torch.roll, shifts=others, dims=axes) if any(others) else Tensor.clone
    return _if_long(_Stencil(call, input, input.shape[axis], reach, compute, example=example))


@sample_rule("pad")
def _pad(call: Call, input: Any, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Description | None:
    """The ranks that have the ends pad them, and their shards grow."""
    if not is_split_along(input, range(input.ndim - len(pad) // 2, input.ndim)):
        return None
    group, axis, cut = input.sharding
    place = 2 * (input.ndim - 1 - axis)
    left, right = pad[place : place + 2]

    def padded(inputs: Tensor, left: int = 0, right: int = 0) -> Tensor:
        return F.pad(inputs, [*pad[:place], left, right, *pad[place + 2 :]], mode, value)

    def example(small: Tensor) -> Tensor:
        return F.pad(small, [int(amount > 0) for amount in pad], mode, value)

    if min(left, right) < 0 or not cut.complete or max(pad) <= 0:
        return None
    if mode == "circular":
        stencil = _Stencil(
            call, input, left + cut.size + right, partial(_around, cut.size, left), padded, example=example
        )
        return _if_long(stencil) if max(left, right) <= cut.size else None
    if mode == "reflect" and not (cut.in_order and left < cut.counts[0] and right < cut.counts[-1]):
        return None
    first, last = cut.owner(0), cut.owner(cut.size - 1)
    ends = [Cut([owner], group.size, int(amount)) for owner, amount in ((first, left), (last, right))]
    output = input.sharding._replace(cut=cuts.joined(*(each for each in (ends[0], cut, ends[1]) if each.size)))
    own = left * (group.rank == first), right * (group.rank == last)
    return Composite(
        lambda: wrap(conformed(padded(input.local, *own), input, example, "pad"), output, label=input.label)
    )
