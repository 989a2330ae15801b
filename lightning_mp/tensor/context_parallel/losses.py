"""Losses over a split axis: each rank computes those of its elements, and the sum is taken over the ranks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_mp.tensor import joint_sums
from lightning_mp.tensor.context_parallel.moving import Moved, evenly
from lightning_mp.tensor.context_parallel.rules import is_split_along, sample_rule
from lightning_mp.tensor.descriptions import Aligned, Call, Composite, Description
from lightning_mp.tensor.logits.chunks import Job, reduce_logits
from lightning_mp.tensor.placement import Copied, Partial, Replicate, Shard
from lightning_mp.tensor.redistribute import redistribute
from lightning_mp.tensor.sharded import ShardedTensor, full_tensor, to_local

_WITH_PLAIN_MEANS = (F.binary_cross_entropy, F.binary_cross_entropy_with_logits)  # Weights change the others' means.


def _summed(call: Call, axes: Any, count: Callable[[], Any]) -> Composite | None:
    """Describes a loss as its terms and their sum. `count` returns the denominator of the mean."""
    options = call.kwargs
    if options.get("size_average") is not None or options.get("reduce") is not None:
        return None
    terms = Call(call.func, call.args, options | {"reduction": "none"})

    def run() -> Any:
        losses = Moved(terms, Aligned(terms, terms.tensors(), axes)).run()
        if losses is NotImplemented or options["reduction"] == "none":
            return losses
        total = losses.to(torch.promote_types(losses.dtype, torch.float32)).sum()
        return (total if options["reduction"] == "sum" else total / count()).to(losses.dtype)

    return Composite(run) if options["reduction"] in ("none", "sum", "mean", "batchmean") else None


@sample_rule(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.poisson_nll_loss, F.kl_div, *_WITH_PLAIN_MEANS)
def _elementwise(call: Call, input: Tensor, target: Tensor, *, reduction: str, **options: Any) -> Composite | None:
    is_usual = options.get("weight") is None or call.func in _WITH_PLAIN_MEANS
    if input.shape != target.shape or not is_usual or (reduction == "batchmean" and call.func is not F.kl_div):
        return None
    return _summed(call, None, lambda: len(input) if reduction == "batchmean" else input.numel())


@sample_rule(F.cross_entropy, F.nll_loss)
def _by_classes(call: Call, input: Tensor, target: Tensor, *, weight: Any, ignore_index: int, **_: Any) -> Any:
    if input.ndim < 2 or is_split_along(input, [1]) or call.kwargs["reduction"] == "batchmean":
        return None
    of_result = list(range(1 - input.ndim, 0))
    of_input, has_probabilities = [of_result[0], None, *of_result[1:]], target.shape == input.shape
    if not has_probabilities and target.shape != input.shape[:1] + input.shape[2:]:
        return None

    def count() -> Any:
        if has_probabilities:
            return input.numel() // input.shape[1]
        valid = (labels := full_tensor(target)) != ignore_index
        return valid.sum() if weight is None else (full_tensor(weight)[labels.long() * valid] * valid).sum()

    return _summed(call, [of_input, of_input if has_probabilities else of_result, [None]], count)


@dataclass(slots=True)
class _ByTokens:
    """Reduces pending logits. Each rank takes all classes of its own tokens."""

    x: ShardedTensor
    tokens: Shard
    weight: Tensor
    bias: Tensor | None
    job: Job

    def run(self) -> Any:
        tokens, job, tag = self.tokens, self.job, "the summary of logits"
        group, of_summary = tokens.group, tokens._replace(axis=1)
        weight, *bias = (
            to_local(each, Copied(group), "a head", joint_sums.in_bucket)
            for each in (self.weight, self.bias)
            if each is not None
        )
        classes = None if job.classes is None else tokens.take(job.classes)
        own = job._replace(classes=classes, seeds=None if job.seeds is None else of_summary.take(job.seeds))
        result = reduce_logits(to_local(self.x, tokens, "a head"), weight, bias[0] if bias else None, own)
        if job.classes is None:
            return redistribute(result, tokens, Replicate(group), tag)
        summary = redistribute(result[0], of_summary, Replicate(group), tag)
        return summary, redistribute(result[1], Partial(group), Replicate(group), tag)


@sample_rule(reduce_logits)
def _reduce_logits(call: Call, x: Any, weight: Tensor, bias: Tensor | None, job: Job) -> Description | None:
    """A sharded weight stays where it is, unless it is smaller than the input."""
    if not isinstance(x, ShardedTensor) or (isinstance(weight, ShardedTensor) and len(weight) > len(x)):
        return None
    tokens = x.sharding if is_split_along(x, [0]) else evenly(x.sharding.group, 0, len(x))
    return _ByTokens(x, tokens, weight, bias, job)
