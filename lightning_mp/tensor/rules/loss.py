"""Cross-entropy on logits that are sharded by class. The ranks all-gather four numbers for each sample."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint

from lightning_mp._compat.autograd import direct, keeps_graph
from lightning_mp._compat.dispatch import in_fake_mode
from lightning_mp._compat.operators import chunk_size
from lightning_mp._compat.tensors import is_batched
from lightning_mp.comm.transports.base import HALVES
from lightning_mp.tensor.descriptions import Aligned, Call, Composite, by_its_body, rule
from lightning_mp.tensor.products import autocast_dtype
from lightning_mp.tensor.redistribute import tracked
from lightning_mp.tensor.rules.across import of_all_ranks
from lightning_mp.tensor.sharded import ShardedTensor, full_tensor, local_tensor


def are_usual_options(
    logits: Tensor, weight: Tensor | None, size_average: Any, reduce: Any, reduction: str, label_smoothing: float
) -> bool:
    """Returns whether this package's own cross-entropies, on shards and in chunks, cover these options."""
    return (
        (size_average, reduce) == (None, None)
        and reduction in ("none", "sum", "mean")
        and 0 <= label_smoothing <= 1
        and (weight is None or (weight.shape == logits.shape[1:2] and not weight.requires_grad))
    )


@rule("cross_entropy")
def _cross_entropy(
    call: Call,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: None = None,
    ignore_index: int = -100,
    reduce: None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Aligned | None:
    understood = (
        input.ndim >= 2
        and target.dtype == torch.int64
        and target.shape == input.shape[:1] + input.shape[2:]
        and are_usual_options(input, weight, size_average, reduce, reduction, label_smoothing)
    )

    def across(logits: ShardedTensor) -> Any:
        if logits.sharding.axis != 1:
            return NotImplemented
        weights = None if weight is None else full_tensor(weight)
        losses, counted = _losses(logits, full_tensor(target), weights, ignore_index, label_smoothing)
        loss = losses if reduction == "none" else losses.sum()
        if reduction == "mean":
            loss = loss / counted.sum()
        return loss if autocast_dtype(loss) else loss.to(logits.dtype)

    return Aligned(call, [input], [[None] * input.ndim], across=across, is_loss=True) if understood else None


@rule("linear_cross_entropy")
def _linear_cross_entropy(
    call: Call,
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: Any = None,
) -> Composite | None:
    """With `options`, torch's kernel would need the full weight. Like it, this holds one chunk of logits at a time."""
    is_chunked = options is not None and not label_smoothing and target.dtype == torch.int64 and linear_weight.ndim == 2
    if not is_chunked:
        return by_its_body(call, *call.args, **call.kwargs)
    if (
        input.ndim != 2
        or target.shape != input.shape[:1]
        or not len(target)
        or reduction not in ("none", "sum", "mean")
    ):
        return None
    ignored = -100 if ignore_index is None else ignore_index
    rows = chunk_size(options, input, len(linear_weight))

    def losses_of(x: Tensor, classes: Tensor, _: Tensor) -> Tensor:
        logits = F.linear(x, linear_weight, linear_bias)
        return F.cross_entropy(logits, classes, weight, ignore_index=ignored, reduction="none")

    def run() -> Tensor:
        classes, watched = full_tensor(target).clone(), local_tensor(linear_weight)  # the checkpoint sees its edits
        chunks = zip(full_tensor(input, "linear_cross_entropy").split(rows), classes.split(rows))
        flags: Any = {"use_reentrant": False, "preserve_rng_state": False}
        losses = torch.cat([checkpoint(losses_of, *chunk, watched, **flags) for chunk in chunks])
        if reduction != "mean":
            return losses if reduction == "none" else losses.sum()
        valid = classes != ignored
        counted = valid if weight is None else full_tensor(weight)[classes.masked_fill(~valid, 0)] * valid
        return (losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32)) / counted.sum()).to(losses.dtype)

    return Composite(run)


def _losses(
    logits: ShardedTensor, target: Tensor, weight: Tensor | None, ignore_index: int, smoothing: float
) -> tuple[Tensor, Tensor]:
    """Returns each sample's loss, and its weight in a mean."""
    group, _, cut = logits.sharding
    x = logits.local  # (samples, own classes, ...)
    valid = target != ignore_index
    classes = target.masked_fill(~valid, 0)
    positions = cut.positions(classes, group.rank).unsqueeze(1)

    own_weight = None
    if smoothing and weight is not None:
        own_weight = cut.take(weight, 0, group.rank).view(-1, *[1] * (x.ndim - 2))
    summarise = _summarised if tracked(x) and not in_fake_mode() else _summary  # a compiler plans the memory itself
    summary, _ = summarise(x, positions, own_weight, bool(smoothing))
    gathered = of_all_ranks(summary, logits.sharding, "cross_entropy")
    tops, sums, chosen, *totals = gathered.unbind(2)  # each is (ranks, samples, ...)

    top = tops.detach().amax(0)
    log_total = (sums * (tops.detach() - top).exp()).sum(0).log()
    counted = valid.to(summary.dtype) if weight is None else weight[classes] * valid
    losses = (top - chosen.sum(0) + log_total) * counted
    if smoothing:
        spread = (top + log_total) * (cut.size if weight is None else weight.sum()) - totals[0].sum(0)
        losses = (1 - smoothing) * losses + smoothing / cut.size * spread
    return losses.masked_fill(~valid, 0), counted


def _summary(x: Tensor, positions: Tensor, weight: Tensor | None, smooths: bool) -> tuple[Tensor, Tensor]:
    """Returns a summary of this rank's classes, and the exponentials. It never holds two copies of `x`.

    Along axis 1 the summary has the largest logit, the sum of the exponentials, the target's logit or 0, and for label
    smoothing the weighted sum of the logits.
    """
    dtype, totals = torch.float32 if x.dtype in HALVES else x.dtype, []
    if smooths:
        totals.append((x.to(dtype) if weight is None else x.to(dtype, copy=True).mul_(weight)).sum(1, keepdim=True))
    top = x.detach().amax(1, keepdim=True).to(dtype).clamp(min=torch.finfo(dtype).min)
    chosen = x.gather(1, positions.clamp(min=0)).to(dtype).masked_fill(positions < 0, 0)
    exponentials = (x - top if x.dtype == dtype else x.to(dtype).sub_(top)).exp_()
    return torch.cat([top, exponentials.sum(1, keepdim=True), chosen, *totals], 1), exponentials


class _Summary(Function):
    """Forward: `_summary`. Backward: turn the exponentials into the gradient, in place unless the graph is retained.

    The largest logit counts as a constant. The exponentials are a result so that a double backward can reach them.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, positions: Tensor, weight: Tensor | None, smooths: bool) -> tuple[Tensor, Tensor]:
        summary, exponentials = _summary(x, positions, weight, smooths)
        ctx.save_for_backward(exponentials, positions, weight)
        ctx.set_materialize_grads(False)
        return summary, exponentials

    @staticmethod
    def backward(ctx: Any, of_summary: Tensor | None, of_exponentials: Tensor | None) -> tuple[Tensor | None, ...]:
        exponentials, positions, weight = ctx.saved_tensors
        if of_summary is None:
            return None if of_exponentials is None else exponentials * of_exponentials, None, None, None
        _, of_sum, of_chosen, *of_total = of_summary.split(1, 1)
        factor = of_sum if of_exponentials is None else of_sum + of_exponentials
        is_traced = torch.is_grad_enabled() or in_fake_mode() or is_batched(factor)
        grad = exponentials * factor if is_traced or keeps_graph() else exponentials.detach().mul_(factor)
        grad.scatter_add_(1, positions.clamp(min=0), of_chosen.masked_fill(positions < 0, 0))
        if of_total:
            grad = grad.add_(*of_total) if weight is None else grad.addcmul_(of_total[0], weight)
        return grad, None, None, None  # autograd rounds it to the dtype of the logits


_summarised = direct(_Summary)
