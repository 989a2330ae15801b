"""The linear layer on local shards: redistribute the input, multiply, and redistribute the output.

    layer              input                      output
    column             Replicate -> Copied        Shard(features)
    row                Shard(features)            Partial -> Replicate
    sequence.column    Shard(tokens) -> Copied    Shard(features)
    sequence.row       Shard(features)            Partial -> Shard(tokens)

The product is left to torch's own autograd nodes, which cost the host least, unless `_Linear` gains something. It
overlaps the collectives of the input's gradient with the product for the weight's, saves the same tensors in both runs
of a checkpoint, and can write the weight's gradient into memory that exists (`gradient_memory.py`).
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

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
from lightning_mp.tensor.gradient_bucket import Bucket
from lightning_mp.tensor.placement import Copied, Partial, Replicate
from lightning_mp.tensor.redistribute import as_gradient, editable, redistribute, summed, tracked, with_mean_gradient
from lightning_mp.tensor.sharded import memory_order


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """Returns the dtype of products on the tensor's device under autocast, or None if autocast is off."""
    if imitation.autocast is not None and tensor.is_meta:
        return imitation.autocast
    if not any_autocast():
        return None
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if device != "meta" and torch.is_autocast_enabled(device) else None


def autocast_to(tensor: Any, dtype: torch.dtype | None) -> Any:
    """Casts a tensor as autocast would. Either argument may be None."""
    cast = dtype is not None and tensor is not None and tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(dtype) if cast else tensor


def add_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    """Adds a bias in place to a product that has been reduced."""
    return y if bias is None else y.add_(autocast_to(bias, autocast_dtype(y)))


def local(x: Tensor, weight: Tensor, bias: Tensor | None, group: Group, losses: int = 1) -> Tensor:
    """Returns `F.linear`, with no collective. The weight gets the mean gradient of that many `losses`."""
    if not tracked(weight) or (losses == 1 and _uses_torch_nodes(weight, group)):
        return F.linear(x, weight, bias)
    if (dtype := autocast_dtype(weight)) is not None:
        x, weight, bias = autocast_to(x, dtype), autocast_to(weight, dtype), autocast_to(bias, dtype)
    return editable(linear(x, weight, bias, None, (group, None, losses, None)))


def column(x: Tensor, weight: Tensor, bias: Tensor | None, group: Group, name: str) -> Tensor:
    """Returns this rank's features for a replicated `x`. The layers that read `x` all-reduce its gradient once."""
    if not tracked(x):
        return local(x, weight, bias, group)
    if (dtype := autocast_dtype(weight)) is not None:
        weight, bias = autocast_to(weight, dtype), autocast_to(bias, dtype)
    cache, kind = context_of(group).replicated_inputs, (Copied(group), weight.dtype)
    if (copied := cache.find(x, kind)) is not None:
        if _uses_torch_nodes(weight, group):
            return F.linear(copied, weight, bias)
        return editable(linear(copied, weight, bias, None, (group, None, 1, None)))
    cast = autocast_to(x, dtype)
    joint_sums.open_bucket(group)
    y, copied = linear(cast, weight, bias, None, (group, _ReplicatedInput(group, name), 1, None))
    cache.leave(x, kind, copied)
    return editable(y)


def row(x: Tensor, weight: Tensor, group: Group, tag: str) -> Tensor:
    """Returns the sum of all ranks' products."""
    if not (tracked(x) or tracked(weight)):
        return summed(F.linear(x, weight), group, tag, overwrite=True)
    if (dtype := autocast_dtype(weight)) is not None:
        x, weight = autocast_to(x, dtype), autocast_to(weight, dtype)
    if x.ndim < 3 or not _uses_torch_nodes(weight, group):  # A matrix may get a sparse gradient, which views reject.
        return editable(linear(x, weight, None, None, (group, None, 1, tag)))
    y: Any = F.linear(x, weight).contiguous()
    ops.all_reduce_(y.data, group.handle, tag)  # Autograd need not know, since each summand has the sum's gradient.
    y.grad_fn.register_prehook(partial(_before_row_backward, group, tag))
    return unsafe_view(y, y.shape)  # The user's edits and hooks go to this view's node, and leave ours alone.


def sum_in_order(y: Tensor, group: Group, tag: str) -> Tensor:
    """Redistributes from `Partial` to `Replicate`, and keeps the memory order of `y`, which it may overwrite."""
    order = memory_order(y, -1)
    if order is None:
        return redistribute(y, Partial(group), Replicate(group), tag, overwrite=True)
    total = redistribute(y.permute(order), Partial(group), Replicate(group), f"{tag} {order}", overwrite=True)
    return total.movedim(tuple(range(total.ndim)), order)


def _uses_torch_nodes(weight: Tensor, group: Group) -> bool:
    """Returns whether a product that has no collective to overlap would gain nothing from `_Linear`."""
    memory = context_of(group).gradient_memory
    return not (in_dispatch_mode() or saved_tensor_hooks() or (memory is not None and memory.serves(weight)))


def _before_row_backward(group: Group, tag: str, grads: tuple[Tensor | None]) -> tuple[Tensor] | None:
    return None if grads[0] is None else (_gradient_of_summand(grads[0], group, tag),)


def _gradient_of_summand(grad: Tensor, group: Group, tag: str) -> Tensor:
    """Returns the gradient of this rank's input to an all-reduce, given that of the sum."""
    grad = as_gradient(grad)
    if torch.is_grad_enabled():  # This pass is itself being differentiated.
        return redistribute(grad, Replicate(group), Copied(group), f"gradient of {tag}")
    return grad


def is_transformed(grad: Tensor) -> bool:
    """Returns whether this backward pass is a batch of passes, or carries tangents."""
    return is_batched(grad) or in_transform() or in_forward_ad()


class ColumnInput(Protocol):
    """Redistributes a column layer's input to `Copied` and its gradient back, in stages that `_Linear` can overlap."""

    def to_copied(self, x: Tensor) -> Tensor:
        """Redistributes the input in the forward pass."""

    def start_to_copied(self, x: Tensor, grad: Tensor) -> Callable[[], Tensor]:
        """Starts to redistribute the saved input in the backward pass. The result waits for it."""

    def gradient_buffer(self, shape: tuple[int, int], grads: list[Tensor]) -> Tensor | None:
        """Returns the memory in which the input's gradient is to be computed from `grads`, or None for any."""

    def start_reduce(self, dx: Tensor, shape: torch.Size) -> Callable[[Tensor | None], Tensor]:
        """Starts to reduce the input's gradient, a matrix. The result takes what was computed meanwhile, and waits."""

    def reduce(self, dx: Tensor | None) -> Tensor | None:
        """Reduces the input's gradient at once, and does not overwrite it."""


class _ReplicatedInput:
    """The `ColumnInput` of plain tensor parallelism. Its only collective is the gradient's all-reduce."""

    __slots__ = ("_bucket", "_group", "_tag")

    def __init__(self, group: Group, name: str) -> None:
        self._group, self._tag = group, f"gradient of the input of {name}"
        self._bucket: Bucket | None = None

    def to_copied(self, x: Tensor) -> Tensor:
        return x

    def start_to_copied(self, x: Tensor, grad: Tensor) -> Callable[[], Tensor]:
        if torch.is_grad_enabled():  # This pass is itself being differentiated.
            x = redistribute(x, Replicate(self._group), Copied(self._group), self._tag)
        return lambda: x

    def gradient_buffer(self, shape: tuple[int, int], grads: list[Tensor]) -> Tensor | None:
        self._bucket = joint_sums.fill_bucket(shape, grads, self._group, self._tag)
        return None if self._bucket is None else self._bucket.main

    def start_reduce(self, dx: Tensor, shape: torch.Size) -> Callable[[Tensor | None], Tensor]:
        group, tag, bucket, self._bucket = self._group, self._tag, self._bucket, None
        if (transformed := is_transformed(dx)) or torch.is_grad_enabled():
            total = redistribute(dx, Partial(group), Replicate(group), tag, overwrite=not transformed)
            return lambda _: total.view(shape)
        if in_fake_mode():  # The graph must not wait before it has computed `dw`.
            ticket = ops.start_all_reduce(dx, group.handle, tag)
            return lambda dw: ops.wait(ticket, dx.shape, [] if dw is None else [dw], group.handle).view(shape)
        flat = dx if bucket is None else bucket.flat
        ops.start_all_reduce_(flat, group.handle, tag if bucket is None else bucket.tag)

        def wait(_: Tensor | None) -> Tensor:
            ops.wait_(flat, group.handle)
            return (dx if bucket is None else bucket.unpack()).view(shape)

        return wait

    def reduce(self, dx: Tensor | None) -> Tensor | None:
        return None if dx is None else redistribute(dx, Partial(self._group), Replicate(self._group), self._tag)


# (group, column_input, losses, sum_tag). It is one argument, since each argument of a Function costs time.
Layer = tuple[Group, ColumnInput | None, int, str | None]


class _Linear(Function):
    """x (..., in) · weight (out, in)ᵀ + bias. With a `sum_tag` the result is all-reduced.

    With a `column_input`, the first layer that reads `x` redistributes it, and returns that tensor as a second result
    for the other layers to take as `copied`. So its backward pass runs after theirs. It reduces the gradient of all
    of them while it computes its weight's gradient. Every variant saves `x` and `weight`, and nothing else.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, copied: Tensor | None, layer: Layer) -> Any:
        group, column_input, _, sum_tag = layer
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        is_first = column_input is not None and copied is None
        if column_input is not None:
            x = column_input.to_copied(x) if copied is None else copied
        ctx.layer = layer, x.shape, is_first
        y = F.linear(x, weight, bias)
        if sum_tag is not None:
            y = summed(y, group, sum_tag, overwrite=True)
        return (y.detach(), x.detach()) if is_first else y.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, copied_grad: Tensor | None = None) -> Any:
        (group, column_input, losses, sum_tag), shape, is_first = ctx.layer
        if grad is None:
            return column_input.reduce(copied_grad) if is_first else None, None, None, None, None
        x, weight = ctx.saved_tensors
        grad = _as_matrix(as_gradient(grad) if sum_tag is None else _gradient_of_summand(grad, group, sum_tag))
        if column_input is None:
            weight = weight if losses == 1 else with_mean_gradient(weight, losses)  # for a double backward
            dx = grad.mm(weight.conj()).view(shape) if ctx.needs_input_grad[0] else None
            return dx, *_parameter_gradients(ctx, grad, x, weight, group, losses), None, None

        wait_for_x = None if x is None else column_input.start_to_copied(x, grad)
        grads = [grad] if copied_grad is None else [grad, copied_grad]
        out = column_input.gradient_buffer((grad.shape[0], shape[-1]), grads)
        if copied_grad is None:
            dx = torch.mm(grad, weight.conj(), out=out)
        else:
            dx = torch.addmm(_as_matrix(copied_grad), grad, weight.conj(), out=out)
        x = None if wait_for_x is None else wait_for_x()
        if not is_first:
            return None, *_parameter_gradients(ctx, grad, x, weight, group, losses), dx.view(shape), None
        wait_for_dx = column_input.start_reduce(dx, shape)
        dw, db = _parameter_gradients(ctx, grad, x, weight, group, losses)
        return wait_for_dx(dw), dw, db, None, None


linear = direct(_Linear)


def _as_matrix(tensor: Tensor) -> Tensor:
    shape = tensor.shape
    return tensor if len(shape) == 2 else tensor.reshape(math.prod(shape[:-1]), shape[-1])


def _parameter_gradients(
    ctx: Any, grad: Tensor, x: Tensor | None, weight: Tensor, group: Group, losses: int
) -> tuple[Tensor | None, Tensor | None]:
    """Returns the gradients of the weight and the bias. `grad` is that of the product, as a matrix."""
    db = grad.sum(0) if ctx.needs_input_grad[2] else None
    if x is None:
        return None, db
    x = _as_matrix(x).conj()
    grad = grad if losses == 1 else grad / losses
    if not weight.is_contiguous():  # A gradient in the weight's own memory order becomes `.grad` without a copy.
        return x.t().mm(grad).t(), db
    memory = context_of(group).gradient_memory
    return grad.t().mm(x) if memory is None else memory.product(grad.t(), x, weight, ctx), db
