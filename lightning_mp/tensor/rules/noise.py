"""Random functions. Every rank draws what one device would draw and keeps its shard, so the streams stay equal."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import init

from lightning_mp.tensor.context import context_of
from lightning_mp.tensor.descriptions import Aligned, Call, by_its_body, rule
from lightning_mp.tensor.placement import Shard
from lightning_mp.tensor.sharded import memory_order


def drawn(
    draw: Callable[[Tensor], Tensor],
    local: Tensor,
    sharding: Shard,
    strides: Any = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Returns this rank's shard of `draw(blank)`, where `blank` is laid out as the full tensor of `local` would be."""
    if (effects := context_of(sharding.group).effects) is not None:  # The ranks' random states may have diverged.
        effects.before_drawing(sharding.group)
    order = memory_order(local, sharding.axis % local.ndim) or tuple(range(local.ndim))
    make = torch.empty_permuted if strides is None else torch.empty_strided
    shape = sharding.shape_of(local.shape)
    noise = draw(make(shape, strides or order, dtype=dtype or local.dtype, device=local.device))
    return torch.empty_like(local, dtype=noise.dtype, device=noise.device).copy_(sharding.take(noise))


@rule("rand_like randn_like")
def _random_like(call: Call, x: Tensor, **kwargs: Any) -> Aligned | None:
    def compute(shards: list[Tensor], sharding: Shard) -> Tensor:
        return drawn(lambda blank: call.on([blank]), shards[0], sharding)

    return None if kwargs.get("requires_grad") else Aligned(call, [x], None, compute)


@rule("normal_ uniform_ bernoulli_ exponential_")
def _fill_randomly(call: Call, x: Tensor, *args: Any, **kwargs: Any) -> Aligned | None:
    def compute(shards: list[Tensor], sharding: Shard) -> Tensor:
        strides = x.stride() if getattr(x, "lineage", None) else None  # with gaps, torch draws in another way
        return shards[0].copy_(drawn(lambda blank: call.on([blank]), shards[0], sharding, strides))

    return Aligned(call, [x], None, compute, in_place=True) if len(call.tensors()) == 1 else None


rule(init.uniform_, init.normal_, init.constant_, init.kaiming_uniform_)(by_its_body)
