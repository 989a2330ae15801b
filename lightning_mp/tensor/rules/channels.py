"""The calls between convolutions: norms, pooling, upsampling and dropout, which keep the channels apart."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_mp._compat.dispatch import in_fake_mode
from lightning_mp.tensor import cut as cuts
from lightning_mp.tensor import joint_sums
from lightning_mp.tensor.descriptions import Aligned, Call, kept, rule
from lightning_mp.tensor.fallback import name_of
from lightning_mp.tensor.placement import Shard
from lightning_mp.tensor.rules.axes import along
from lightning_mp.tensor.rules.noise import drawn
from lightning_mp.tensor.sharded import Proxy, ShardedTensor, full_tensor, to_local, wrap

LEAST_CHANNELS = 2  # for each rank, since the strides of a single channel do not show whether it is channels-last
_POOLS = "max_pool# max_pool#_with_indices avg_pool# lp_pool# adaptive_avg_pool# adaptive_max_pool#"


@dataclass(slots=True)
class ByGroups:
    """A call that treats each of `groups` equal groups of channels on its own, and may mix all other axes.

    Its `weights` have as many groups along their first axes. `compute` takes the local shards of `x` and of the
    weights, and the sharding of the groups.
    """

    call: Call
    x: Tensor
    axis: int
    groups: int
    weights: Sequence[Tensor | None]
    compute: Callable[[Tensor, list[Any], Shard], Tensor]

    def run(self) -> Any:
        x, name = self.x, name_of(self.call.func)
        for lead, axis in (*((weight, 0) for weight in self.weights), (x, self.axis)):
            if isinstance(lead, ShardedTensor) and lead.sharding.axis == axis and lead.numel():
                group, cut = lead.sharding.group, cuts.coarsened(lead.sharding.cut, lead.shape[axis] // self.groups)
                if cut is not None and min(cut.counts) * (x.shape[self.axis] // self.groups) >= LEAST_CHANNELS:
                    break
        else:
            return NotImplemented

        def shard_of(tensor: Tensor, axis: int) -> Tensor:
            placement = Shard(group, axis, cuts.widened(cut, tensor.shape[axis] // self.groups))
            return to_local(tensor, placement, f"an operand of {name}", joint_sums.in_bucket)

        weights = [None if weight is None else shard_of(weight, 0) for weight in self.weights]
        y = self.compute(shard_of(x, self.axis), weights, Shard(group, 0, cut))
        channels = cuts.widened(cut, y.shape[self.axis] // cut.counts[group.rank])
        label = lead.label if lead is x else f"the output of {lead.label}"
        return wrap(y, Shard(group, self.axis, channels), label=label)


def own_groups(groups: Shard) -> int:
    return groups.cut.counts[groups.group.rank]


def _have_channels(x: Tensor, *vectors: Tensor | None) -> bool:
    return all(each is None or each.shape == (x.shape[1],) for each in vectors)


@rule("group_norm")
def _group_norm(
    call: Call, input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> ByGroups | None:
    def compute(x: Tensor, weights: list[Any], groups: Shard) -> Tensor:
        return F.group_norm(x, own_groups(groups), weights[0], weights[1], eps)

    fits = num_groups > 0 and input.shape[1] % num_groups == 0 and _have_channels(input, weight, bias)
    return ByGroups(call, input, 1, num_groups, [weight, bias], compute) if fits else None


@rule("batch_norm instance_norm")
def _channel_norm(
    call: Call,
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    **options: Any,
) -> ByGroups | None:
    """The running statistics stay replicated, so the ranks all-gather their updates."""
    statistics = [each for each in (running_mean, running_var) if each is not None]
    is_usual = call.func in (F.batch_norm, F.instance_norm) and len(statistics) != 1
    if not is_usual or any(isinstance(each, Proxy) or each.requires_grad for each in statistics):
        return None
    updates = options.get("training", False) if call.func is F.batch_norm else options.get("use_input_stats", True)

    def compute(x: Tensor, weights: list[Any], channels: Shard) -> Tensor:
        own: list[Any] = [channels.take(each).clone() for each in statistics]
        y = call.func(x, *(own or [None, None]), *weights, **options)
        if own and updates:
            both = wrap(torch.stack(own), channels._replace(axis=1), label="the running statistics")
            for old, new in zip(statistics, full_tensor(both, name_of(call.func))):
                (old if in_fake_mode() else old.data).copy_(new)  # torch's kernel counts no version either
        return y

    fits = _have_channels(input, weight, bias, *statistics)
    return ByGroups(call, input, 1, input.shape[1], [weight, bias], compute) if fits else None


@rule("pixel_shuffle pixel_unshuffle")
def _shuffle(call: Call, input: Tensor, *args: Any, **kwargs: Any) -> ByGroups | None:
    (factor,) = (*args, *kwargs.values())
    groups, rest = divmod(input.shape[-3], factor**2 if call.func is torch.pixel_shuffle and factor else 1)
    return None if rest else ByGroups(call, input, input.ndim - 3, groups, [], lambda x, *_: call.on([x]))


def pooled_dims(call: Call) -> int:
    """Returns how many trailing axes a pooling function works on: 2 for `max_pool2d`."""
    return int(name_of(call.func).partition("pool")[2][0])


@rule(*(_POOLS.replace("#", f"{n}d") for n in (1, 2, 3)))
def _pool(call: Call, input: Tensor, *args: Any, **kwargs: Any) -> Aligned:
    return along(call, input, range(-pooled_dims(call), 0))


@rule("interpolate")
def _interpolate(call: Call, input: Tensor, *args: Any, **kwargs: Any) -> Aligned:
    return along(call, input, range(2, input.ndim))


@rule("dropout1d dropout2d dropout3d")
def _channel_dropout(call: Call, input: Tensor, p: float, training: bool, inplace: bool) -> Aligned:
    """Channel dropout draws one number for each sample and channel."""
    batched = {F.dropout1d: 3, F.dropout3d: 5}.get(call.func, input.ndim)
    planes = range(2 if input.ndim == batched else 1, input.ndim)

    def compute(shards: list[Tensor], sharding: Shard) -> Tensor:
        x = shards[0]
        corners = x[tuple(slice(1 if d in planes else None) for d in range(x.ndim))]
        noise = drawn(lambda blank: call.func(blank.fill_(1), p), corners, sharding)
        return x.mul_(noise) if inplace else x * noise

    return Aligned(call, [input], [kept(input.ndim, *planes)], compute if training and p else None, in_place=inplace)
