"""`flex_attention`, sharded by heads."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from lightning_mp._compat import flex
from lightning_mp._compat.dispatch import in_fake_mode
from lightning_mp.tensor.captures import Lifted, lift
from lightning_mp.tensor.containers import map_tensors, tensors_in
from lightning_mp.tensor.descriptions import Call, handles, rule
from lightning_mp.tensor.placement import Shard
from lightning_mp.tensor.rules.attention import Attention

_FUSED_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_LEAST_FUSED_WIDTH = 16  # of a head


@dataclass(frozen=True)
class _Settings:
    """The arguments that are not tensors. Both functions take their captured tensors as further arguments."""

    score_mod: Callable
    mask_mod: Callable
    scale: float
    options: dict[str, Any]
    backend: str | None  # of `torch.compile`, or None for torch's unfused implementation


def in_place_of_operator(
    query: Tensor, key: Tensor, value: Tensor, score_mod: Callable, block_mask: tuple, scale: float, options: dict
) -> tuple[Tensor, ...]:
    """Returns the output, and the rows' log-sum-exps and largest scores. Those that nobody asked for are empty."""
    *blocks, mask_mod = block_mask
    examples = [torch.zeros((), dtype=dtype, device=query.device) for dtype in (query.dtype, *[torch.int32] * 4)]
    score, mask = lift(score_mod, examples), lift(mask_mod, examples[1:])
    if any(not each.is_faithful and not each.is_plain for each in (score, mask)):
        raise RuntimeError(
            "In a sharded run, a score_mod or mask_mod cannot use `torch.cond`. One that captures a tensor which is "
            "sharded or needs a gradient also cannot use a custom autograd.Function, `no_grad`, TorchScript or an "
            "assignment to elements. Write that part with torch's plain operations, `torch.where` and `detach()`."
        )
    backend = _backend(query, value) or (None if score.is_faithful and mask.is_faithful else "eager")

    def chosen(original: Callable, lifted: Lifted) -> tuple[Callable, list[Tensor]]:
        if backend and lifted.is_plain:  # the compiler finds such tensors by itself
            return original, []
        return lifted.function, [t.to(query.device) if t.is_cpu and t.ndim == 0 else t for t in lifted.captured]

    (score_mod, score_captured), (mask_mod, mask_captured) = chosen(score_mod, score), chosen(mask_mod, mask)
    settings = _Settings(score_mod, mask_mod, scale, options, backend)
    return _as_the_operator(query, key, value, blocks, score_captured, mask_captured, settings)


@handles(flex.OPERATOR)
def _in_a_graph(
    func: Callable,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable,
    block_mask: tuple,
    scale: float,
    options: dict,
    score_captured: tuple = (),
    mask_captured: tuple = (),
) -> tuple[Tensor, ...]:
    """Runs the operator in Dynamo's graph, where captured tensors are arguments. A tracing backend makes the kernel."""
    *blocks, mask_mod = block_mask
    settings = _Settings(score_mod, mask_mod, scale, options, None if in_fake_mode() else _backend(query, value))
    return _as_the_operator(query, key, value, blocks, list(score_captured), list(mask_captured), settings)


def _as_the_operator(
    query: Tensor, key: Tensor, value: Tensor, blocks: list, for_score: list, for_mask: list, settings: _Settings
) -> tuple[Tensor, ...]:
    out, *rows = flex_attention(query, key, value, blocks, for_score, map_tensors(Tensor.detach, for_mask), settings)
    return out, *(query.new_empty(0) if row is None else row.squeeze(-1) for row in rows)


def _backend(query: Tensor, value: Tensor) -> str | None:
    """Chooses the compiler. On a GPU that must not depend on the caller, since a recomputation has another caller."""
    fits = query.dtype in _FUSED_DTYPES and min(query.shape[-1], value.shape[-1]) >= _LEAST_FUSED_WIDTH
    return "inductor" if (query.is_cuda and fits and flex.has_triton()) or flex.called_under_inductor() else None


def flex_attention(*args: Any) -> tuple[Any, ...]:
    """This is the call that rules and the planner see. Its arguments are those of `_attend`."""
    tensors = tensors_in(args)
    if has_torch_function(tensors):
        return handle_torch_function(flex_attention, tensors, *args)
    return _attend(*args)


@rule(flex_attention)
def _describe(
    call: Call, query: Tensor, key: Tensor, value: Tensor, blocks: list, *captured_and_settings: Any
) -> Attention | None:
    tables, heads = tensors_in(blocks), query.shape[1]
    if tables[0].ndim != 3 or any(table.shape[1] not in (1, heads) for table in tables):
        return None

    def compute(shards: list[Tensor], sharding: Shard) -> Any:
        others = iter(shards)
        q, k, v, my_blocks, for_score, for_mask, settings = map_tensors(lambda _: next(others), call.args)
        my_heads = sharding.cut.take(torch.arange(heads, dtype=torch.int32, device=q.device), 0, sharding.group.rank)
        return _attend(
            q, k, v, map_tensors(Tensor.contiguous, my_blocks), for_score, for_mask, settings, my_heads.clone()
        )

    by_head, captured = [query, key, value, *tables], tensors_in(captured_and_settings)
    axes = [[None, -3, *[None] * (t.ndim - 2)] for t in by_head] + [[None] * t.ndim for t in captured]
    return Attention(call, by_head + captured, axes, compute)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    blocks: list,
    score_captured: list[Tensor],
    mask_captured: list[Tensor],
    settings: _Settings,
    heads: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    """Runs flex attention on ordinary tensors. `heads` gives the number that each head has on one device.

    The results for each row get a last axis of one element, so that their heads line up with the output's.
    """
    score_mod, mask_mod = settings.score_mod, settings.mask_mod
    if heads is not None:
        score_mod, mask_mod = _renumbered_score(score_mod), _renumbered_mask(mask_mod)
        score_captured, mask_captured = [heads, *score_captured], [heads, *mask_captured]
    args = query, key, value, score_mod, mask_mod, tuple(blocks), tuple(score_captured), tuple(mask_captured)
    if settings.backend is None:
        out, *rows = _kernel(*args, settings.scale, settings.options)
    else:
        with torch.compiler.set_stance("default"):
            out, *rows = _compiled_kernel(settings.backend)(*args, settings.scale, settings.options)
    return out, *(None if row is None else row.unsqueeze(-1) for row in rows)


def _renumbered_score(score_mod: Callable) -> Callable:
    return lambda score, b, h, q, k, heads, *captured: score_mod(score, b, heads[h].to(h.dtype), q, k, *captured)


def _renumbered_mask(mask_mod: Callable) -> Callable:
    return lambda b, h, q, k, heads, *captured: mask_mod(b, heads[h].to(h.dtype), q, k, *captured)


@functools.cache
def _compiled_kernel(backend: str) -> Callable:
    return torch.compile(_kernel, backend=backend, fullgraph=True)


def _kernel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable,
    mask_mod: Callable,
    blocks: tuple,
    score_captured: tuple,
    mask_captured: tuple,
    scale: float,
    options: dict,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Calls the operator. Uncompiled, it gives gradients only to the captured tensors that are among its arguments."""
    if torch.compiler.is_dynamo_compiling():
        for tensor in (query, key, value):  # the kernel is made for one number of heads, and one width
            flex.mark_static(tensor, 1)
            flex.mark_static(tensor, 3)

        def bound_score(score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
            return score_mod(score, b, h, q, k, *score_captured)

        def bound_mask(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
            return mask_mod(b, h, q, k, *mask_captured)

        out, lse, largest = flex.OPERATOR(query, key, value, bound_score, (*blocks, bound_mask), scale, options)
    else:
        block_mask, captured = (*blocks, mask_mod), (score_captured, mask_captured)
        out, lse, largest = flex.OPERATOR(query, key, value, score_mod, block_mask, scale, options, *captured)
    return out, lse if options["OUTPUT_LOGSUMEXP"] else None, largest if options["OUTPUT_MAX"] else None
