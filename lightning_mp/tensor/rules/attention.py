"""Attention, sharded by heads."""

import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import CausalBias

from lightning_mp._compat.dispatch import without_dispatch_modes
from lightning_mp._compat.operators import attention_is_fused, safe_softmax
from lightning_mp.comm.transports.base import HALVES
from lightning_mp.tensor import imitation
from lightning_mp.tensor.descriptions import Aligned, Call, Composite, Lowered, by_its_body, kept, rule
from lightning_mp.tensor.placement import Shard
from lightning_mp.tensor.products import autocast_dtype
from lightning_mp.tensor.redistribute import tracked
from lightning_mp.tensor.rules.dropout import dropout
from lightning_mp.tensor.sharded import ShardedTensor, full_tensor, reject_tracing

rule("multi_head_attention_forward")(by_its_body)


@rule("scaled_dot_product_attention")
def _attention(
    call: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Aligned | None:
    if isinstance(attn_mask, CausalBias):  # It only stands for a mask, and cannot be sharded.
        return None
    operands = [t for t in (query, key, value, attn_mask) if t is not None]
    shapes = [t.shape for t in operands]  # `compute` is cached, so it must not hold the tensors.
    if not enable_gqa:
        torch.broadcast_shapes(*(t.shape[:-2] for t in operands))  # declines heads that do not match

    compute = partial(attend, shapes, dropout_p, is_causal, scale, enable_gqa)
    axes = [kept(t.ndim, *range(-min(t.ndim, 2), 0)) for t in operands]
    return Attention(call, operands, axes, compute, is_repeatable=True)


def attend(
    shapes: list[torch.Size],
    p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    shards: list[Tensor],
    sharding: Shard,
) -> Tensor:
    """Returns attention on the local shards. `shapes` are those of the full operands."""
    q, k, v = shards[:3]
    mask = shards[3] if len(shards) > 3 else None
    grouped = enable_gqa and not q.shape[-3] == k.shape[-3] == v.shape[-3]
    if not p or (q.is_meta and not imitation.is_cpu):
        y = F.scaled_dot_product_attention(q, k, v, mask, 0.0, is_causal, scale=scale, enable_gqa=grouped)
        # A rank with one head broadcasts none, so it may get a fused kernel, and another memory order, than one device.
        is_unfused = not enable_gqa and shapes[0][:-2] != shapes[1][:-2] and not _fuses_broadcasts(q.device, q.dtype)
        return y.clone(memory_format=torch.contiguous_format) if is_unfused else y
    if q.is_cpu or q.is_meta or not _is_fused(shards, shapes, p, is_causal, enable_gqa):
        return _with_one_devices_dropout(q, k, v, mask, p, is_causal, scale, grouped, sharding)
    with own_stream(q.device, sharding.group.rank):
        return F.scaled_dot_product_attention(q, k, v, mask, p, is_causal, scale=scale, enable_gqa=grouped)


class Attention(Aligned):
    def lower(self) -> Lowered:
        key, value = self.operands[1:3]
        alike = key.shape == value.shape and key.dtype == value.dtype and key.requires_grad and value.requires_grad
        if not alike or any(isinstance(t, ShardedTensor) and t.sharding.cut.complete for t in (key, value)):
            return Aligned.lower(self)
        return Composite(self._run_stacked)

    def _run_stacked(self) -> Any:
        """Stacks replicated keys and values, as in multi-query attention, so that one all-reduce serves both."""
        (query, key, value, *mask), axes, compute = self.operands, self.axes, self.compute
        assert axes is not None and compute is not None
        operands = [query, torch.stack([full_tensor(key, "attention"), full_tensor(value, "attention")]), *mask]

        def apart(shards: list[Tensor], sharding: Shard) -> Tensor:
            return compute([shards[0], *shards[1].unbind(), *shards[2:]], sharding)

        return Aligned(self.call, operands, [axes[0], [None, *axes[1]], *axes[3:]], apart).run()


@lru_cache(maxsize=16)
def _fuses_broadcasts(device: torch.device, dtype: torch.dtype) -> bool:
    """Returns whether attention with one key head for several query heads keeps the queries' memory order."""
    with without_dispatch_modes(), torch.no_grad():
        q = torch.zeros(1, 2, 2, 8, dtype=dtype, device=device).transpose(1, 2)
        return not F.scaled_dot_product_attention(q, q[:, :1], q[:, :1]).is_contiguous()


def _is_fused(shards: list[Tensor], shapes: list[torch.Size], p: float, is_causal: bool, enable_gqa: bool) -> bool:
    """Returns whether one GPU would use a fused kernel. It asks about the full shapes, so that all ranks agree."""
    reject_tracing("attention with dropout chooses its kernel when it runs")

    def blank(tensor: Tensor, shape: torch.Size) -> Tensor:
        is_cast = tensor.is_floating_point() and tensor.dtype != torch.float64
        dtype = (autocast_dtype(tensor) if is_cast else None) or tensor.dtype
        row = torch.empty(shape[-1:], dtype=dtype, device=tensor.device)
        return row.expand(shape).requires_grad_(tracked(tensor))

    with without_dispatch_modes():
        return attention_is_fused(*map(blank, shards, shapes), dropout_p=p, is_causal=is_causal, enable_gqa=enable_gqa)


def _with_one_devices_dropout(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    p: float,
    is_causal: bool,
    scale: float | None,
    grouped: bool,
    sharding: Shard,
) -> Tensor:
    """Computes attention as torch does without a fused kernel, with this rank's shard of one device's dropout mask."""
    dtype = q.dtype if q.dtype == torch.float64 else autocast_dtype(q) or q.dtype
    with torch.autocast("cpu" if q.is_meta else q.device.type, enabled=False), imitation.without_autocast():
        q, k, v = (t.to(dtype).float() if dtype in HALVES else t for t in (q, k, v))
        if grouped:
            k, v = (t.repeat_interleave(q.shape[-3] // t.shape[-3], -3) for t in (k, v))
        scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
        if is_causal:
            mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
        if mask is not None:
            scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
        weights = safe_softmax(scores, -1)
        return (dropout(weights, weights, sharding, float(p)) @ v).to(dtype)


@contextmanager
def own_stream(device: torch.device, rank: int) -> Iterator[None]:
    """Gives this rank a random stream that is derived from the common one, for a kernel that draws its own mask."""
    generator = torch.default_generator
    if device.type != "cpu":
        generator = torch.get_device_module(device).default_generators[device.index]
    state = generator.get_state()
    generator.manual_seed(zlib.crc32(state.numpy().tobytes(), rank))
    try:
        yield
    finally:
        generator.set_state(state)
        torch.rand(1, device=device)
