"""Describes the calls on a split sample: by a rule of this package, or by the usual one with the cut free to move."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_mp.comm.group import Group
from lightning_mp.tensor.context_parallel.moving import Moved, evenly
from lightning_mp.tensor.descriptions import Aligned, Call, Composite, Description, Joined, by_table, describe, register
from lightning_mp.tensor.rules.attention import Attention
from lightning_mp.tensor.rules.axes import Dims, along, listed
from lightning_mp.tensor.rules.contractions import Contraction
from lightning_mp.tensor.rules.dense import Dense
from lightning_mp.tensor.sharded import ShardedTensor

SAMPLE_RULES: dict[Callable, Callable[..., Description | None]] = {}


def sample_rule(*funcs: str | Callable) -> Callable[[Callable], Callable]:
    """Works as `rule`. If such a rule returns None, the call's usual description applies."""
    return partial(register, SAMPLE_RULES, funcs)


def describe_on_sample(call: Call, group: Group) -> Description | None:
    """Works as `describe`, for a mesh whose `group` splits the samples."""
    sharded = [each for each in call.tensors() if isinstance(each, ShardedTensor)]
    if all(each.is_of_parameter() for each in sharded) or any(each.sharding.group is not group for each in sharded):
        return describe(call.func, call.args, call.kwargs)
    found = by_table(SAMPLE_RULES, call) or describe(call.func, call.args, call.kwargs)
    match found:
        case Dense() if isinstance(found.x, ShardedTensor) and not _sums_shards(found):
            return Moved(call, found.aligned(), is_product=True)
        case Contraction() if not _is_small_sum(found):
            return Moved(call, found, is_product=True)
        case Attention() if not (heads := found.operands[0].shape[1]) % group.size:  # as for `flex_attention`
            return Moved(call, found, evenly(group, -3, heads) if found.axes_of(0)[0] is None else None)
        case Joined() if not all(map(partial(is_split_along, axes=[found.axis]), found.elsewhere.operands)):
            return Moved(call, found.elsewhere)
        case Aligned() if type(found) is Aligned and call.func is not Tensor.new_empty:
            return Moved(call, found)
    return found


def is_split_along(x: Any, axes: Any) -> bool:
    return isinstance(x, ShardedTensor) and x.sharding.axis in axes


def _sums_shards(dense: Dense) -> bool:
    """Returns whether both factors are activations that are split along the axis of the sum, as in `x.T @ x`."""
    is_split = is_split_along(dense.x, [dense.x.ndim - 1]) and is_split_along(dense.weight, [1 - dense.out_axis])
    return is_split and not isinstance(dense.weight, nn.Parameter)


def _is_small_sum(product: Contraction) -> bool:
    """Returns whether the sharded factors are split along a summed axis, and the result is smaller than a shard."""
    factors: list[Any] = list(product.operands[-2:])
    sharded = [place for place, each in enumerate(factors) if isinstance(each, ShardedTensor)]
    if not any(all(pair[place] == factors[place].sharding.axis for place in sharded) for pair in product.summed):
        return False
    sizes = {axis: size for place in (0, 1) for axis, size in zip(product.axes_of(place - 2), factors[place].shape)}
    result = torch.Size(size for axis, size in sizes.items() if axis is not None).numel()
    return any(result * factors[place].sharding.group.size <= factors[place].numel() for place in sharded)


# The rules that only name the axes which a call mixes

_FFT = [getattr(torch.fft, f"{kind}fft") for kind in ("", "i", "r", "ir", "h", "ih")]


@sample_rule(*_FFT)
def _fft(call: Call, input: Tensor, n: Any = None, dim: int = -1, norm: Any = None) -> Aligned:
    return along(call, input, [dim])


@sample_rule(*(getattr(torch.fft, f"{each.__name__.removeprefix('fft_')}2") for each in _FFT))
def _fft2(call: Call, input: Tensor, s: Any = None, dim: Dims = (-2, -1), norm: Any = None) -> Aligned:
    return along(call, input, listed(dim, input.ndim))


@sample_rule(*(getattr(torch.fft, f"{each.__name__.removeprefix('fft_')}n") for each in _FFT))
def _fftn(call: Call, input: Tensor, s: Any = None, dim: Dims = None, norm: Any = None) -> Aligned:
    return along(call, input, listed(range(-len(s), 0) if dim is None and s else dim, input.ndim))


@sample_rule(torch.fft.fftshift, torch.fft.ifftshift)
def _fftshift(call: Call, input: Tensor, dim: Dims = None) -> Aligned:
    return along(call, input, listed(dim, input.ndim))


@sample_rule(torch.complex, torch.polar, "angle")
def _pointwise(call: Call, *args: Tensor) -> Aligned:
    return Aligned(call, call.tensors())


@sample_rule("cross")
def _cross(call: Call, input: Tensor, other: Tensor, dim: int) -> Aligned:
    mixed = range(-input.ndim, 0)[dim]
    return Aligned(
        call, [input, other], [[None if d == mixed else d for d in range(-t.ndim, 0)] for t in (input, other)]
    )


@sample_rule("cdist")
def _distances(call: Call, x1: Tensor, x2: Tensor, **options: Any) -> Aligned:
    return Aligned(call, [x1, x2], [[*range(-x1.ndim, -2), -2, None], [*range(-x2.ndim, -2), -1, None]])


@sample_rule(F.grid_sample)
def _grid_sample(call: Call, input: Tensor, grid: Tensor, **options: Any) -> Aligned:
    batch, channels, *places = range(-input.ndim, 0)
    return Aligned(call, [input, grid], [[batch, channels, *[None] * len(places)], [batch, *places, None]])


@sample_rule("dropout1d dropout2d dropout3d")
def _channel_dropout(call: Call, input: Tensor, p: float, training: bool, inplace: bool) -> Composite | None:
    """It draws one number for each sample and channel, which every rank can do."""
    first = 2 if input.ndim == {F.dropout1d: 3, F.dropout3d: 5}.get(call.func, input.ndim) else 1

    def drop() -> Tensor:
        if not training or p == 0:
            return input
        noise = call.func(input.new_ones((*input.shape[:first], *[1] * (input.ndim - first))), p)
        return input.mul_(noise) if inplace else input * noise

    return Composite(drop, verbatim=True) if is_split_along(input, range(first, input.ndim)) else None
