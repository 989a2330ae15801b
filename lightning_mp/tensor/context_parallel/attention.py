"""Attention over a split sequence.

If the heads divide among the ranks, an all-to-all gives each rank all tokens of some heads (Ulysses). Otherwise each
rank keeps its queries, and gathers the keys and values. That is also the way for a mask that all heads share, of which
a rank then needs only its own rows.
"""

import math
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

from lightning_mp.tensor import cut as cuts
from lightning_mp.tensor import imitation
from lightning_mp.tensor.context_parallel.moving import Moved, evenly, is_long
from lightning_mp.tensor.context_parallel.rules import is_split_along, sample_rule
from lightning_mp.tensor.cut import Cut
from lightning_mp.tensor.descriptions import Aligned, Call, Composite, Description, describe, kept
from lightning_mp.tensor.placement import Shard
from lightning_mp.tensor.products import autocast_dtype, autocast_to
from lightning_mp.tensor.rules.attention import attend
from lightning_mp.tensor.sharded import ShardedTensor, memory_order

_MOST_IDLE = 1 / 8  # the share of the time for which an uneven number of heads may leave the ranks idle


@sample_rule("scaled_dot_product_attention")
def _attention(
    call: Call,
    query: Any,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Description | None:
    usual = describe(call.func, call.args, call.kwargs)
    if not isinstance(usual, Aligned) or (is_causal and attn_mask is not None):
        return Composite(lambda: NotImplemented)
    group = next(each for each in usual.operands if isinstance(each, ShardedTensor)).sharding.group
    ndim, length = query.ndim, query.shape[-2]

    def suits(axis: int) -> bool:
        """Returns whether the axis of the heads, or of the batch, is a better one to split than that of the queries."""
        size, mask = query.shape[axis], () if attn_mask is None else attn_mask.shape
        is_enough = size >= group.size if axis == -3 else is_long(size, group)
        needs_whole_mask = math.prod(mask[-2:-1]) > 1 and math.prod(mask[axis : axis + 1]) == 1
        return (
            is_enough and -size % group.size <= _MOST_IDLE * size and not (needs_whole_mask and is_long(length, group))
        )

    if is_split_along(query, range(ndim - 2)) and query.sharding.cut.complete:
        output = query.sharding._replace(axis=query.sharding.axis - ndim)
    elif (axis := next(filter(suits, range(-3, -ndim - 1, -1)), None)) is not None:
        output = evenly(group, axis, query.shape[axis])
    elif is_long(length, group):
        options = dropout_p, is_causal, scale, enable_gqa
        compute = partial(_on_queries, [each.shape for each in usual.operands], *options)
        axes = [kept(ndim, -1), usual.axes_of(1), usual.axes_of(2), *(kept(m.ndim, -1) for m in usual.operands[3:])]
        is_kept = is_split_along(query, [ndim - 2]) and query.sharding.cut.complete
        cut = query.sharding.cut if is_kept else cuts.even(int(length), group.size)
        output = Shard(group, -2, _balanced(int(length), group.size) if is_causal else cut)
        return Moved(call, Aligned(call, usual.operands, axes, compute), output, is_product=True)
    else:
        return Composite(lambda: NotImplemented)

    def run() -> Any:
        q, k, v, *mask = usual.operands
        if output.axis == -3 and enable_gqa:
            k, v = (_with_enough_heads(each, output.cut) for each in (k, v))
        return Moved(call, Aligned(call, [q, k, v, *mask], usual.axes, usual.compute), output, is_product=True).run()

    return Composite(run)


def _with_enough_heads(keys: Tensor, of_queries: Cut) -> Tensor:
    """Repeats the heads that several ranks need, while the tensor is still split by tokens."""
    shared_by = of_queries.size // keys.shape[-3]
    times = shared_by // math.gcd(shared_by, of_queries.block)
    return keys if times == 1 or keys.shape[-3] == 1 else keys.repeat_interleave(times, -3)


@lru_cache(maxsize=256)
def _balanced(length: int, ranks: int) -> Cut:
    """Gives each rank an early and a late piece, so that all have the same work under a causal mask."""
    return Cut(np.repeat([*range(ranks), *reversed(range(ranks))], cuts.even(length, 2 * ranks).counts), ranks)


def _on_queries(
    shapes: list[torch.Size],
    p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    shards: list[Tensor],
    sharding: Shard,
) -> Tensor:
    """`is_causal` would align the mask with this rank's first query, so it is replaced by one with an offset."""
    q, k, v = shards[:3]
    if is_causal and (p or k.shape[-2] != sharding.cut.size):
        positions = sharding.cut.take(torch.arange(sharding.cut.size, device=q.device), 0, sharding.group.rank)
        shards, is_causal = [q, k, v, torch.arange(k.shape[-2], device=q.device) <= positions[:, None]], False
    if not is_causal:
        return attend(shapes, p, False, scale, enable_gqa, shards, sharding)
    spans = sharding.cut.ranges_of(sharding.group.rank)
    queries = autocast_to(q, autocast_dtype(q)).split([stop - start for start, stop in spans], -2)
    options = {"scale": scale, "enable_gqa": enable_gqa}
    pieces = [_last_rows(q, k[..., :stop, :], v[..., :stop, :], options) for q, (_, stop) in zip(queries, spans)]
    order = memory_order(pieces[0], q.ndim - 2) or tuple(range(q.ndim))
    joined = torch.cat([each.permute(order) for each in pieces], order.index(q.ndim - 2))
    return joined.movedim(tuple(range(q.ndim)), order)


def _last_rows(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
    """Returns causal attention for queries that belong to the last keys, and builds no mask."""
    rows, columns = q.shape[-2], k.shape[-2]
    if rows == columns or (q.is_meta and not imitation.is_cpu):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, **options)
    if not (q.is_cpu or q.is_meta):
        return F.scaled_dot_product_attention(q, k, v, causal_lower_right(rows, columns), **options)
    # With the queries reversed, an entry of the mask depends only on the sum of its indices. So one vector holds all.
    diagonals = F.pad(q.new_zeros(columns), (0, rows - 1), value=-math.inf)
    mask = diagonals.as_strided((rows, columns), (1, 1))
    return F.scaled_dot_product_attention(q.flip(-2), k, v, mask, **options).flip(-2)
