"""Reduces a head's logits over the classes, and holds only one chunk of tokens at a time.

The backward pass computes each chunk again. If the loss is a weighted sum whose weights are known, the forward pass
computes the gradients while it has the chunk, so that no product is repeated.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function
from torch.overrides import handle_torch_function

from lightning_mp._compat.autograd import direct, keeps_graph
from lightning_mp._compat.dispatch import without_autocast
from lightning_mp._compat.tensors import is_unchanged_since, snapshot
from lightning_mp.tensor import imitation
from lightning_mp.tensor.descriptions import Call, functions, rule
from lightning_mp.tensor.placement import Copied, Replicate, Shard
from lightning_mp.tensor.products import autocast_to, is_transformed
from lightning_mp.tensor.redistribute import redistribute, tracked
from lightning_mp.tensor.rules.across import first_largest, of_all_ranks
from lightning_mp.tensor.sharded import Proxy, ShardedTensor, to_local

Step = tuple[Callable, tuple, dict]  # an elementwise call, without its first argument
CASTS = frozenset(functions("to type float double half bfloat16"))
_LEAST_TOKENS, _MOST_TOKENS, _MOST_CHUNKS = 32, 1024, 16


def chunk_length(tokens: int, width: int) -> int:
    """A chunk is about half as large as the weight, which each chunk reads. Many small ones would cost the host."""
    return max(min(width // 2, _MOST_TOKENS), -(-tokens // _MOST_CHUNKS), _LEAST_TOKENS)


class Job(NamedTuple):
    """What to do with the logits. Without `classes` the result is each token's argmax."""

    autocast: torch.dtype | None  # the dtype of the product
    steps: tuple[Step, ...]  # from the product to the logits
    classes: Tensor | None = None  # (tokens,)
    spread: Tensor | None = None  # (classes,), a weight for each class's log-probability, as for label smoothing
    seeds: Tensor | None = None  # (3, tokens), the weights of the summary in the total
    is_eager: bool = False  # whether the forward pass may compute the total's gradients


def reduce_logits(x: Tensor, weight: Tensor, bias: Tensor | None, job: Job) -> Any:
    """Returns the summary and the total of the logits of `x` (tokens, width), or their argmax. It is a torch function.

    The summary (3, tokens) has the logsumexp, the log-probability of the token's class, and the `spread`-weighted sum
    of all log-probabilities. The total is its sum, weighted by `seeds`.
    """
    if sharded := [each for each in (x, weight, bias) if isinstance(each, Proxy)]:
        return handle_torch_function(reduce_logits, sharded, x, weight, bias, job)
    return _reduce(x, weight, bias, job, None)


@dataclass(slots=True)
class _ByClasses:
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    job: Job

    def run(self) -> Any:
        weight = self.weight
        if not isinstance(weight, ShardedTensor) or weight.sharding.axis or not weight.sharding.cut.complete:
            return NotImplemented
        shard, tag = weight.sharding, f"the input of {weight.label}"
        bias = None if self.bias is None else to_local(self.bias, shard, tag)
        return _reduce(to_local(self.x, Copied(shard.group), tag), weight.local, bias, self.job, shard)


@rule(reduce_logits)
def _by_classes(call: Call, *args: Any) -> _ByClasses:
    return _ByClasses(*args)


def _reduce(x: Tensor, weight: Tensor, bias: Tensor | None, job: Job, shard: Shard | None) -> Any:
    with without_autocast(), imitation.without_autocast():
        if job.classes is None:
            with torch.no_grad():
                return _Logits(x, weight, bias, job, shard).argmax()
        is_tracked = any(tracked(each) for each in (x, weight, bias) if each is not None)
        return direct(_Reduce)(x, weight, bias, job._replace(is_eager=job.is_eager and is_tracked), shard)


class _Logits:
    """The logits of all tokens for this rank's classes, which are computed chunk by chunk."""

    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None, job: Job, shard: Shard | None) -> None:
        self.x, self.weight, self.bias = (autocast_to(each, job.autocast) for each in (x, weight, bias))
        self.job, self.shard = job, shard
        self.positions, self.spread = job.classes, job.spread  # A class of another rank has the position -1.
        if shard is not None:
            self.positions = None if job.classes is None else shard.cut.positions(job.classes, shard.group.rank)
            self.spread = None if job.spread is None else shard.take(job.spread)

    def chunks(self) -> Iterator[slice]:
        """There is at least one, so that the results have their dtype even if there are no tokens."""
        length = chunk_length(*self.x.shape)
        return (slice(start, start + length) for start in range(0, max(len(self.x), 1), length))

    def at(self, rows: Any, for_gradient: bool = False) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Returns new logits in at least float32, and a function that takes their gradient back to the product."""
        product = logits = F.linear(self.x[rows], self.weight, self.bias)
        dtype, is_nested = product.dtype, torch.is_grad_enabled()
        needs_graph = for_gradient and any(func not in CASTS for func, _, _ in self.job.steps)
        with torch.set_grad_enabled(needs_graph or is_nested):
            if needs_graph:
                product.requires_grad_()
            for func, args, kwargs in self.job.steps:
                logits = func(logits, *args, **kwargs)
        wide = torch.promote_types(logits.dtype, torch.float32)
        if not needs_graph:
            return logits.to(wide), lambda grad: grad.to(dtype)
        return logits.to(wide, copy=True), lambda grad: _back_through(logits, product, grad, is_nested)

    def summarise(self, logits: Tensor, rows: slice) -> Tensor:
        """Returns four numbers for each token, from which `combine` works. It leaves exponentials in `logits`."""
        assert self.positions is not None
        positions = self.positions[rows, None]
        top = logits.amax(1).clamp(min=torch.finfo(logits.dtype).min)
        chosen = logits.gather(1, positions if self.shard is None else positions.clamp(min=0))
        spread = torch.zeros_like(top) if self.spread is None else logits.mv(self.spread.to(logits.dtype))
        total = logits.sub_(top[:, None]).exp_().sum(1)
        return torch.stack([top, total, chosen.masked_fill(positions < 0, 0)[:, 0], spread])

    def combine(self, own: Tensor) -> Tensor:
        """Collective. Returns the summary over all classes."""
        by_rank = own[None] if self.shard is None else of_all_ranks(own, self.shard, "the summary of logits")
        tops, totals, chosen, spreads = by_rank.unbind(1)
        top = tops.amax(0)
        log_total = (totals * (tops - top).exp()).sum(0).log()
        spread = spreads.sum(0)
        if self.job.spread is not None:
            spread = spread - (top + log_total) * self.job.spread.sum().to(top.dtype)
        return torch.stack([top + log_total, chosen.sum(0) - top - log_total, spread])

    def argmax(self) -> Tensor:
        tops, classes = map(torch.cat, zip(*(self.at(rows)[0].max(1) for rows in self.chunks())))
        return classes if self.shard is None else first_largest(tops, classes, self.shard)

    def gradient(self, exponentials: Tensor, scale: Any, seeds: Tensor, rows: Any, in_place: bool) -> Tensor:
        """Returns the logits' gradient, given that of the summary. `exponentials * scale` are the probabilities."""
        assert self.positions is not None
        (of_logsumexp, of_chosen, of_spread), positions = seeds[:, :, None].unbind(0), self.positions[rows, None]
        factor = of_logsumexp - of_chosen
        if self.job.spread is not None:
            factor = factor - of_spread * self.job.spread.sum().to(factor.dtype)
        grad = exponentials.mul_(factor * scale) if in_place else exponentials * (factor * scale)
        grad.scatter_add_(1, positions.clamp(min=0), of_chosen.masked_fill(positions < 0, 0))
        return grad if self.spread is None else grad.add_(of_spread * self.spread.to(grad.dtype))


def _back_through(logits: Tensor, product: Tensor, grad: Tensor, is_nested: bool) -> Tensor:
    return torch.autograd.grad(logits, product, grad.to(logits.dtype), create_graph=is_nested)[0]


class _Gradients:
    """Sums the chunks' gradients of the input, the weight and the bias, in at least float32."""

    def __init__(self, x: Tensor, weight: Tensor, needs: tuple[bool, ...], in_place: bool) -> None:
        self._x, self._weight, self._needs, self._in_place = x, weight, needs, in_place
        self._dtype = torch.promote_types(weight.dtype, torch.float32)
        self._of_rows: list[Tensor] = []
        self._of_weight: Any = None
        self._of_bias: Any = None

    def add(self, grad: Tensor, rows: Any) -> None:
        if self._needs[0]:
            self._of_rows.append(grad.mm(self._weight))
        if self._needs[1] and self._of_weight is not None and self._in_place and grad.dtype == self._dtype:
            self._of_weight.addmm_(grad.t(), self._x[rows])
        elif self._needs[1]:
            self._of_weight = self._sum(self._of_weight, grad.t().mm(self._x[rows]))
        if self._needs[2]:
            self._of_bias = self._sum(self._of_bias, grad.sum(0, dtype=self._dtype))

    def _sum(self, total: Tensor | None, term: Tensor) -> Tensor:
        return term.to(self._dtype) if total is None else total.add_(term) if self._in_place else total + term

    def results(self) -> list[Any]:
        return [torch.cat(self._of_rows).to(self._dtype) if self._needs[0] else None, self._of_weight, self._of_bias]


class _Reduce(Function):
    """Forward: the summary and its total. Backward: the gradients of this rank's classes, with no collective."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, job: Job, shard: Shard | None) -> Any:
        logits = _Logits(x, weight, bias, job, shard)
        ctx.early = None
        if job.is_eager and job.seeds is not None and logits.x.dtype != torch.float16:  # That needs the loss's scale.
            gradients, parts = _Gradients(logits.x, logits.weight, ctx.needs_input_grad, in_place=True), []
            for rows in logits.chunks():
                values, back = logits.at(rows, for_gradient=True)
                parts.append(logits.combine(own := logits.summarise(values, rows)))
                scale, seeds = (own[0] - parts[-1][0]).exp()[:, None], job.seeds[:, rows].to(values.dtype)
                gradients.add(back(logits.gradient(values, scale, seeds, rows, in_place=True)), rows)
                del values, back  # before the next chunk is computed
            summary, ctx.early = torch.cat(parts, 1), gradients.results()
        else:
            summary = logits.combine(torch.cat([logits.summarise(logits.at(r)[0], r) for r in logits.chunks()], 1))
        if any(ctx.needs_input_grad):
            # An edit through `.data` raises no version. The logits must be computed again as they were before it.
            ctx.is_cast = logits.weight is not weight
            ctx.values = logits.weight if ctx.is_cast else snapshot(weight), None if bias is None else bias.clone()
            ctx.save_for_backward(x, weight, bias, summary)
            ctx.job, ctx.shard = job, shard
            ctx.set_materialize_grads(False)
        weighted = summary[:0] if job.seeds is None else (summary * job.seeds).masked_fill(job.seeds == 0, 0)
        return summary, weighted.sum().to(summary.dtype)

    @staticmethod
    def backward(ctx: Any, of_summary: Any, of_total: Any) -> tuple[Tensor | None, ...]:
        x, weight, bias, summary = ctx.saved_tensors
        (early, ctx.early), job, shard, values = (ctx.early, None), ctx.job, ctx.shard, ctx.values
        if not keeps_graph():
            del ctx.values
        given = [each for each in (of_summary, of_total) if each is not None]
        if not given:
            return None, None, None, None, None
        is_plain = not torch.is_grad_enabled() and not any(map(is_transformed, given))
        if early and of_summary is None and is_plain and (ctx.is_cast or is_unchanged_since(weight, values[0])):
            return *(each if each is None else each.mul_(of_total) for each in early), None, None
        del early
        seeds = of_summary if of_total is None else (job.seeds * of_total).to(summary.dtype)
        seeds = seeds + of_summary if len(given) == 2 else seeds
        with without_autocast(), imitation.without_autocast():
            if is_plain:
                logits = _Logits(x, values[0], values[1], job, shard)
                return *_recomputed(logits, values[0] if ctx.is_cast else weight, summary, seeds, ctx), None, None
            if shard is not None:  # Each rank uses these for its own classes.
                route = Replicate(shard.group), Copied(shard.group), "the summary of logits"
                summary, seeds = redistribute(summary, *route), redistribute(seeds, *route)
            logits = _Logits(x, weight, bias, job, shard)
            gradients = _Gradients(logits.x, logits.weight, ctx.needs_input_grad, in_place=False)
            for rows in logits.chunks():
                chunk, back = logits.at(rows, for_gradient=True)
                probabilities = (chunk - summary[0, rows, None]).exp()
                gradients.add(back(logits.gradient(probabilities, 1, seeds[:, rows], rows, in_place=False)), rows)
            return *gradients.results(), None, None


def _recomputed(logits: _Logits, weight: Tensor, summary: Tensor, seeds: Tensor, ctx: Any) -> list[Any]:
    """Returns the gradients. It skips the tokens that have none, such as those of a masked prompt."""
    x, gradients = logits.x, _Gradients(logits.x, weight, ctx.needs_input_grad, in_place=True)
    tokens = torch.arange(len(x), device=x.device) if x.is_meta else seeds.any(0).nonzero()[:, 0]
    for rows in tokens.split(chunk_length(*x.shape)):
        values, back = logits.at(rows, for_gradient=True)
        probabilities = values.sub_(summary[0, rows, None]).exp_()
        gradients.add(back(logits.gradient(probabilities, 1, seeds[:, rows], rows, in_place=True)), rows)
        del values, probabilities, back  # before the next chunk is computed
    of_rows, *others = gradients.results()
    return [None if of_rows is None else of_rows.new_zeros(x.shape).index_copy_(0, tokens, of_rows), *others]
