"""The calls that reduce pending logits over their classes without building them."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_mp._compat.dispatch import without_autocast
from lightning_mp.tensor.descriptions import functions
from lightning_mp.tensor.logits.chunks import Job, reduce_logits
from lightning_mp.tensor.logits.pending import LOSSES, PendingLogits
from lightning_mp.tensor.products import autocast_dtype, autocast_to
from lightning_mp.tensor.redistribute import tracked
from lightning_mp.tensor.rules.loss import are_usual_options
from lightning_mp.tensor.sharded import full_tensor


def _serves(*funcs: Callable) -> Callable[[Callable], Callable]:
    """Registers `loss(func, logits, ...)`. A call whose arguments do not fit its signature builds the logits."""

    def run(
        loss: Callable, signature: inspect.Signature, func: Callable, x: PendingLogits, args: Any, kwargs: Any
    ) -> Any:
        try:
            signature.bind(func, x, *args, **kwargs)
        except TypeError:
            return None
        with torch.set_grad_enabled(tracked(x)):
            result = loss(func, x, *args, **kwargs)
        if result is not None and result.requires_grad:
            x.note_loss()
        return result

    def register(loss: Callable) -> Callable:
        LOSSES.update(dict.fromkeys(funcs, partial(run, loss, inspect.signature(loss))))
        return loss

    return register


def _reduce(x: PendingLogits, rows: Tensor, **fields: Any) -> Any:
    head = x.head
    with head.weights_as_they_were():
        inputs = head.x.flatten(0, -2).index_select(0, rows.flatten())
        return reduce_logits(inputs, head.weight, head.bias, Job(head.autocast, x.form.steps, **fields))


def _is_class_axis(x: PendingLogits, dim: Any) -> bool:
    dims = list(dim) if isinstance(dim, (list, tuple)) else [dim]
    return dims in ([x.form.axis], [x.form.axis - x.ndim])


def _is_index(x: PendingLogits, index: Any, shape: Any) -> bool:
    return isinstance(index, Tensor) and (index.dtype, index.device, index.shape) == (torch.int64, x.device, shape)


@_serves(F.cross_entropy, F.nll_loss)
def _cross_entropy(
    func: Callable,
    x: PendingLogits,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: None = None,
    ignore_index: int = -100,
    reduce: None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    """Tokens whose label is ignored are left out. Finding them makes the host wait for the device once."""
    if not (
        x.form.axis == 1
        and x.form.is_log_softmax == (func is F.nll_loss)
        and _is_index(x, target, x.shape[:1] + x.shape[2:])
        and are_usual_options(x, weight, size_average, reduce, reduction, label_smoothing)
    ):
        return None
    wide, labels = torch.promote_types(x.dtype, torch.float32), target.flatten()
    kept = torch.arange(len(labels), device="meta") if x.is_meta else (labels != ignore_index).nonzero()[:, 0]
    rows, classes = x.form.rows.flatten()[kept], labels[kept]
    counted = torch.ones_like(classes, dtype=wide) if weight is None else weight[classes].to(wide)
    of_spread = torch.full_like(counted, -label_smoothing / x.shape[1])
    seeds = torch.stack([torch.zeros_like(counted), counted * (label_smoothing - 1), of_spread])
    spread = None if not label_smoothing else counted.new_ones(x.shape[1]) if weight is None else weight.clone()
    if reduction == "none":
        losses = (_reduce(x, rows, classes=classes, spread=spread)[0][1:] * seeds[1:]).sum(0)
        loss = losses.new_zeros(len(labels)).index_copy(0, kept, losses).view(target.shape)
    else:
        is_eager, x.head.is_first = x.head.is_first, x.head.is_first and not tracked(x)
        loss = _reduce(x, rows, classes=classes, spread=spread, seeds=seeds, is_eager=is_eager)[1]
        if reduction == "mean":  # The mean of no tokens is NaN, but its gradients are zeros.
            loss = loss / counted.sum() if len(counted) else loss + torch.nan
    return loss if autocast_dtype(loss) else loss.to(x.dtype)


def _picked(x: PendingLogits, rows: Tensor, classes: Tensor) -> Tensor:
    """Returns the value of one class for each of `rows`. A plain logit needs only that class's row of the weight."""
    if x.form.is_log_softmax:
        return _reduce(x, rows, classes=classes.flatten().clone())[0][1].view(classes.shape).to(x.dtype, copy=True)
    head, wide = x.head, torch.promote_types(x.head.x.dtype, torch.float32)
    with head.weights_as_they_were(), without_autocast():
        inputs = autocast_to(head.x.flatten(0, -2)[rows], head.autocast)
        weights = autocast_to(full_tensor(F.embedding(classes, head.weight)), head.autocast)
        logits = (inputs.to(wide) * weights.to(wide)).sum(-1)
        if head.bias is not None:
            logits = logits + autocast_to(full_tensor(head.bias)[classes], head.autocast)
    logits = logits.to(inputs.dtype)
    for func, args, kwargs in x.form.steps:
        logits = func(logits, *args, **kwargs)
    return logits


@_serves(*functions("gather"))
def _gather(func: Callable, x: PendingLogits, dim: int, index: Tensor) -> Tensor | None:
    fits = _is_class_axis(x, dim) and _is_index(x, index, x.form.rows.shape)
    return _picked(x, x.form.rows, index) if fits else None


@_serves(*functions("logsumexp"))
def _logsumexp(func: Callable, x: PendingLogits, dim: Any, keepdim: bool = False) -> Tensor | None:
    if x.form.is_log_softmax or not _is_class_axis(x, dim):
        return None
    rows, dtype = x.form.rows, func(x.local.new_zeros(1), 0).dtype
    result = _reduce(x, rows, classes=rows.new_zeros(rows.numel()))[0][0].to(dtype, copy=True)
    return result.view(rows.shape if keepdim else rows.squeeze(x.form.axis).shape)


@_serves(*functions("argmax"))
def _argmax(func: Callable, x: PendingLogits, dim: int, keepdim: bool = False) -> Tensor | None:
    if x.form.is_log_softmax or not _is_class_axis(x, dim):
        return None
    rows = x.form.rows
    with torch.no_grad():
        return _reduce(x, rows).view(rows.shape if keepdim else rows.squeeze(x.form.axis).shape)
