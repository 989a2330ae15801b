"""Cross-entropy on logits that are split by class. The ranks exchange four numbers a sample."""

from typing import Any

import torch
from torch import Tensor

from lightning_mp.comm.transports.base import HALVES
from lightning_mp.tensor import cut as cuts
from lightning_mp.tensor.placement import Replicate, Shard
from lightning_mp.tensor.products import autocast_dtype
from lightning_mp.tensor.redistribute import redistribute
from lightning_mp.tensor.sharded import ShardedTensor, full_tensor
from lightning_mp.tensor.steps import Aligned, Call, rule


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
        and (size_average, reduce) == (None, None)
        and reduction in ("none", "sum", "mean")
        and 0 <= label_smoothing <= 1
        and (weight is None or (weight.shape == input.shape[1:2] and not weight.requires_grad))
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


def _losses(
    logits: ShardedTensor, target: Tensor, weight: Tensor | None, ignore_index: int, smoothing: float
) -> tuple[Tensor, Tensor]:
    """Each sample's loss, and its weight in a mean."""
    group, _, cut = logits.sharding
    x = logits.local.float() if logits.dtype in HALVES else logits.local  # (samples, own classes, ...)
    valid = target != ignore_index
    classes = target.masked_fill(~valid, 0)
    places = cut.positions(classes, group.rank).unsqueeze(1)

    # Of its own classes each rank sends the largest logit, the sum of exponentials and the target's logit or 0.
    top = x.detach().amax(1, keepdim=True).clamp(min=torch.finfo(x.dtype).min)
    terms = [top, (x - top).exp_().sum(1, keepdim=True), x.gather(1, places.clamp(min=0)).masked_fill(places < 0, 0)]
    if smoothing:
        weighted = x if weight is None else x * cut.take(weight, 0, group.rank).view(-1, *[1] * (x.ndim - 2))
        terms.append(weighted.sum(1, keepdim=True))
    ranks = Shard(group, 0, cuts.even(group.size, group.size))
    everyones = redistribute(torch.cat(terms, 1).unsqueeze(0), ranks, Replicate(group), "cross_entropy")
    tops, sums, chosen, *totals = everyones.unbind(2)  # each is (ranks, samples, ...)

    top = tops.detach().amax(0)
    log_total = (sums * (tops.detach() - top).exp()).sum(0).log()
    counted = valid.to(x.dtype) if weight is None else weight[classes] * valid
    losses = (top - chosen.sum(0) + log_total) * counted
    if smoothing:
        spread = (top + log_total) * (cut.size if weight is None else weight.sum()) - totals[0].sum(0)
        losses = (1 - smoothing) * losses + smoothing / cut.size * spread
    return losses.masked_fill(~valid, 0), counted
