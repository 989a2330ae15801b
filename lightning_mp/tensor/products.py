"""The products of a sharded linear layer, on slices, with their collectives and their gradients."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from lightning_mp._compat.autograd import direct, saved_tensor_hooks
from lightning_mp._compat.dispatch import any_autocast, in_dispatch_mode, in_fake_mode, in_forward_ad, in_transform
from lightning_mp._compat.tensors import is_batched, unsafe_view
from lightning_mp.comm import ops
from lightning_mp.comm.group import Group
from lightning_mp.tensor import imitation, joint_sums
from lightning_mp.tensor.context import context_of
from lightning_mp.tensor.placement import Copied, Partial, Replicate
from lightning_mp.tensor.redistribute import as_gradient, editable, redistribute, summed, tracked, with_mean_gradient
from lightning_mp.tensor.sharded import memory_order


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    if imitation.autocast is not None and tensor.is_meta:
        return imitation.autocast
    if not any_autocast():
        return None
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if device != "meta" and torch.is_autocast_enabled(device) else None


def autocast_to(tensor: Any, dtype: torch.dtype | None) -> Any:
    cast = dtype is not None and tensor is not None and tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(dtype) if cast else tensor


def column(x: Tensor, weight: Tensor, bias: Tensor | None, group: Group, tag: str) -> Tensor:
    """For a replicated `x`. The layers that read it share one sum of its gradient."""
    if not tracked(x):
        return local(x, weight, bias, group)
    if (dtype := autocast_dtype(weight)) is not None:
        weight, bias = autocast_to(weight, dtype), autocast_to(bias, dtype)
    taps, kind = context_of(group).taps, (Copied(group), weight.dtype)
    tap = taps.find(x, kind)
    if tap is not None:
        is_torchs = _is_torchs(weight, group)
        return F.linear(tap, weight, bias) if is_torchs else editable(_linear(tap, weight, bias, group, 1, None))
    narrowed = autocast_to(x, dtype)
    joint_sums.set_anchor(group)
    y, tap = _column(narrowed, weight, bias, group, tag)
    taps.leave(x, kind, tap)
    return editable(y)


def row(x: Tensor, weight: Tensor, group: Group, tag: str) -> Tensor:
    """The sum of all ranks' products."""
    if not (tracked(x) or tracked(weight)):
        return summed(F.linear(x, weight), group, tag, overwrite=True)
    if (dtype := autocast_dtype(weight)) is not None:
        x, weight = autocast_to(x, dtype), autocast_to(weight, dtype)
    if x.ndim < 3 or not _is_torchs(weight, group):  # a matrix may get a sparse gradient, which no view passes on
        return editable(_linear(x, weight, None, group, 1, tag))
    y: Any = F.linear(x, weight).contiguous()
    ops.all_reduce_(y.data, group.handle, tag)  # autograd need not know: each term's gradient is that of the sum
    y.grad_fn.register_prehook(partial(_before_row_backward, group, tag))
    return unsafe_view(y, y.shape)  # with another node, so that the user's edits and hooks leave that one alone


def sum_in_order(terms: Tensor, group: Group, tag: str) -> Tensor:
    """From `Partial` to `Replicate`, in the memory order of the `terms`, which it may overwrite."""
    order = memory_order(terms, -1)
    if order is None:
        return redistribute(terms, Partial(group), Replicate(group), tag, overwrite=True)
    total = redistribute(terms.permute(order), Partial(group), Replicate(group), f"{tag} {order}", overwrite=True)
    return total.movedim(tuple(range(total.ndim)), order)


def _before_row_backward(group: Group, tag: str, grads: tuple[Tensor | None]) -> tuple[Tensor] | None:
    return None if grads[0] is None else (_of_terms(grads[0], group, tag),)


def _of_terms(grad: Tensor, group: Group, tag: str) -> Tensor:
    """The gradient of a sum over the ranks, as that of this rank's term."""
    grad = as_gradient(grad)
    if torch.is_grad_enabled():  # this pass is itself being differentiated
        return redistribute(grad, Replicate(group), Copied(group), f"gradient of {tag}")
    return grad


def _is_torchs(weight: Tensor, group: Group) -> bool:
    """Whether the product is left to torch's own nodes, which cost the host less than `_Linear`."""
    memory = context_of(group).gradient_memory
    return not (in_dispatch_mode() or saved_tensor_hooks() or (memory is not None and memory.serves(weight)))


def local(x: Tensor, weight: Tensor, bias: Tensor | None, group: Group, losses: int = 1) -> Tensor:
    """`F.linear`, with no collective. The weight gets the mean gradient of that many `losses`."""
    if not tracked(weight) or (losses == 1 and _is_torchs(weight, group)):
        return F.linear(x, weight, bias)
    if (dtype := autocast_dtype(weight)) is not None:
        x, weight, bias = autocast_to(x, dtype), autocast_to(weight, dtype), autocast_to(bias, dtype)
    return editable(_linear(x, weight, bias, group, losses, None))


class _Linear(Function):
    """x (..., in) · weight (out, in)ᵀ. With a `tag` the ranks' results are summed."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, group: Group, losses: int, tag: str | None
    ) -> Tensor:
        _save(ctx, x, weight, group, losses, tag)
        y = F.linear(x, weight, bias)
        return (y if tag is None else summed(y, group, tag, overwrite=True)).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return None, None, None, None, None, None
        (x, weight), (shape, group, losses, tag) = ctx.saved_tensors, ctx.layer
        weight = weight if losses == 1 else with_mean_gradient(weight, losses)  # if this pass is differentiated too
        grad = as_matrix(as_gradient(grad) if tag is None else _of_terms(grad, group, tag))
        dx = grad.mm(weight.conj()).view(shape) if ctx.needs_input_grad[0] else None
        return dx, *of_parameters(ctx, grad, x, weight), None, None, None


class _Column(Function):
    """Forward: the product, and a tap of x for the other layers that read it.

    Backward: the input's gradient, with that of the tap, is summed over the ranks while the weight's is computed.
    It saves the same tensors as `_Linear`, which a recomputation may use in its place.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, group: Group, tag: str) -> Any:
        _save(ctx, x, weight, group, 1, tag)
        return F.linear(x, weight, bias).detach(), x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, tap_grad: Tensor | None) -> Any:
        shape, group, _, name = ctx.layer
        tag = f"gradient of the input of {name}"
        if grad is None:
            dx = None if tap_grad is None else redistribute(tap_grad, Partial(group), Replicate(group), tag)
            return dx, None, None, None, None
        (x, weight), grad = ctx.saved_tensors, as_matrix(grad)
        joint = joint_sums.beside(
            (grad.shape[0], shape[-1]), [grad] if tap_grad is None else [grad, tap_grad], group, tag
        )
        out = None if joint is None else joint.own
        if tap_grad is None:
            dx = torch.mm(grad, weight.conj(), out=out)
        else:
            dx = torch.addmm(as_matrix(tap_grad), grad, weight.conj(), out=out)
        is_transformed = is_batched(dx) or in_transform() or in_forward_ad()  # many passes in one, or tangents
        if torch.is_grad_enabled() or is_transformed:  # or this pass is itself being differentiated
            dx = redistribute(dx, Partial(group), Replicate(group), tag, overwrite=not is_transformed)
            x = None if x is None else redistribute(x, Replicate(group), Copied(group), tag)
            return dx.view(shape), *of_parameters(ctx, grad, x, weight), None, None
        finish = _start_sum(dx, group, tag) if joint is None else _start_sum(joint.flat, group, joint.tag)
        dw, db = of_parameters(ctx, grad, x, weight)
        total = finish(dw)
        return (total if joint is None else joint.hand_out()).view(shape), dw, db, None, None


_linear, _column = direct(_Linear), direct(_Column)


def _save(ctx: Any, x: Tensor, weight: Tensor, group: Group, losses: int, tag: str | None) -> None:
    ctx.layer = x.shape, group, losses, tag
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)


def as_matrix(tensor: Tensor) -> Tensor:
    shape = tensor.shape
    return tensor if len(shape) == 2 else tensor.reshape(math.prod(shape[:-1]), shape[-1])


def of_parameters(ctx: Any, grad: Tensor, x: Tensor | None, weight: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of the weight and the bias. `grad` is that of the product, as a matrix."""
    db = grad.sum(0) if ctx.needs_input_grad[2] else None
    if x is None:
        return None, db
    _, group, losses, _ = ctx.layer
    x = as_matrix(x).conj()
    grad = grad if losses == 1 else grad / losses
    if not weight.is_contiguous():  # in the weight's own memory order, so that it becomes `.grad` without a copy
        return x.t().mm(grad).t(), db
    memory = context_of(group).gradient_memory
    return grad.t().mm(x) if memory is None else memory.product(grad.t(), x, weight, ctx), db


def _start_sum(terms: Tensor, group: Group, tag: str) -> Callable[[Tensor | None], Tensor]:
    """The result takes what was computed meanwhile, and returns the sum. It may overwrite `terms`."""
    if in_fake_mode():
        ticket = ops.start_all_reduce(terms, group.handle, tag)
        return lambda meanwhile: ops.wait(ticket, terms.shape, [] if meanwhile is None else [meanwhile], group.handle)
    ops.start_all_reduce_(terms, group.handle, tag)
    return lambda _: ops.wait_(terms, group.handle) or terms
