"""Buckets small gradients with the all-reduce of a column layer's input gradient.

A replicated tensor that meets shards, such as a norm's weight that all heads use, gets a partial gradient on each rank.
Its sum is not needed until the backward pass has reached the column layer before it, which all-reduces anyway. So one
autograd node puts the partial gradient in a queue, and another, which runs after that layer, returns the sum. If the
layer has not taken the gradient by then, the second node all-reduces it, so no order of the nodes gives a wrong result.

Under context parallelism every weight is such a tensor, and no layer all-reduces. The second node then runs some layers
later, and sums all that has been queued by then.

All ranks must run these nodes in one order, though their graphs differ: a rank with one head makes fewer copies than
one with two. Autograd goes by sequence numbers and breaks ties arbitrarily, so each second node gets a unique number.
The all-reduce's tag also lists the gradients by serial number, so that ranks in another order would get an error.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from lightning_mp._compat.autograd import direct, renumber, reserve_node_numbers
from lightning_mp._compat.dispatch import in_fake_mode, in_forward_ad, in_transform
from lightning_mp._compat.recomputation import is_recorded
from lightning_mp._compat.tensors import is_batched
from lightning_mp.comm import ops
from lightning_mp.comm.group import Group
from lightning_mp.tensor.context import context_of
from lightning_mp.tensor.gradient_bucket import Bucket, SmallGradient
from lightning_mp.tensor.placement import Copied, Partial, Replicate, Shard, of_gradient
from lightning_mp.tensor.redistribute import as_gradient, redistribute, summed

_MAX_PADDED = 1 << 14  # elements; beyond that, the zeros around a shard's gradient cost more than a collective
_MAX_SMALL_GRADIENTS = 8  # in one layer's bucket
# Under context parallelism, a gradient's sum is not needed until this many more have been computed.
_WEIGHTS_AHEAD = 16
_LEAST_ALONE = 1 << 16  # elements; such a gradient is summed in the background meanwhile


def open_bucket(group: Group) -> None:
    """Makes later small gradients wait for the next autograd node, which reduces the gradient of a layer's input."""
    context_of(group).gradient_queue.node_numbers = reserve_node_numbers(_MAX_SMALL_GRADIENTS)


def fill_bucket(shape: Sequence[int], grads: Sequence[Tensor], group: Group, tag: str) -> Bucket | None:
    """Returns the bucket for an input gradient that is computed from `grads`, or None if nothing can join it."""
    queue = context_of(group).gradient_queue
    if not queue.waiting or not all(map(_can_be_bucketed, grads)):
        return None
    others = queue.take(group, grads[0])
    return Bucket(shape, others, grads[0], tag) if others else None


def as_layer_input(tensor: Tensor, target: Copied, tag: str) -> Tensor:
    """Redistributes a layer's replicated input, and opens a bucket for the all-reduce of its gradient."""
    if not _is_plain():
        return redistribute(tensor, Replicate(target.group), target, tag)
    open_bucket(target.group)
    return _layer_input(tensor, target.group, f"gradient of {tag}")


def in_bucket(tensor: Tensor, target: Copied | Shard, tag: str) -> Tensor:
    """Redistributes a replicated tensor. Its gradient joins the open bucket, if there is one and it has room."""
    context = context_of(target.group)
    queue, is_ahead = context.gradient_queue, context.sample_group is target.group
    if is_ahead and _is_plain():
        queue.node_numbers += reserve_node_numbers(max(_WEIGHTS_AHEAD - len(queue.node_numbers), 0))
    if not queue.node_numbers and isinstance(target, Copied):
        return as_layer_input(tensor, target, tag)
    if not queue.node_numbers or not _is_plain() or (isinstance(target, Shard) and tensor.numel() > _MAX_PADDED):
        return redistribute(tensor, Replicate(target.group), target, tag)
    queue.count += 1
    gradient = SmallGradient(target, tensor.shape, f"gradient of {tag} (number {queue.count})")
    gradient.starts_at_once = is_ahead and isinstance(target, Copied) and tensor.numel() >= _LEAST_ALONE
    tensor = _dequeue(tensor, gradient)
    renumber(tensor.grad_fn, queue.node_numbers.pop(0))  # It runs after the layer's node, and later ones run first.
    return _enqueue(tensor, gradient)


def _is_plain() -> bool:
    """Returns False while a recomputation, a compiler or a transform watches the calls."""
    return not (is_recorded() or in_fake_mode() or in_transform() or in_forward_ad())


def _can_be_bucketed(grad: Tensor) -> bool:
    """Returns False if this backward pass is itself being differentiated, or is a batch of passes."""
    return not torch.is_grad_enabled() and not is_batched(grad) and _is_plain()


def _all_reduce(bucket: Bucket, group: Group) -> Tensor:
    summed(bucket.flat, group, bucket.tag, overwrite=True)
    return bucket.unpack()


def _reduce_separately(gradient: SmallGradient, value: Tensor) -> Tensor:
    return redistribute(value, of_gradient(gradient.target), Replicate(gradient.target.group), gradient.tag)


class _LayerInput(Function):
    """Forward: nothing. Backward: all-reduce the gradient, in one bucket with those in the queue."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group, tag: str) -> Tensor:
        ctx.route = group, tag
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        if grad is None:
            return None, None, None
        (group, tag), grad = ctx.route, as_gradient(grad)
        bucket = fill_bucket(grad.shape, [grad], group, tag)
        if bucket is None:
            return redistribute(grad, Partial(group), Replicate(group), tag), None, None
        bucket.main.copy_(grad)
        return _all_reduce(bucket, group), None, None


class _Enqueue(Function):
    """Forward: take the local shard, if the target is one. Backward: queue the gradient, and return a placeholder."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, gradient: SmallGradient) -> Tensor:
        ctx.gradient = gradient
        ctx.set_materialize_grads(False)
        return (gradient.target.take(tensor) if isinstance(gradient.target, Shard) else tensor).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        gradient = ctx.gradient
        waiting, gradient.value = context_of(gradient.target.group).gradient_queue.waiting, None
        if gradient in waiting:  # A backward pass that failed has left it there.
            waiting.remove(gradient)
        if grad is None:
            return None, None
        grad = as_gradient(grad)
        if not _can_be_bucketed(grad):
            return _reduce_separately(gradient, grad), None
        if gradient.starts_at_once:
            gradient.value = grad.clone(memory_format=torch.contiguous_format)
            ops.start_all_reduce_(gradient.value, gradient.target.group.handle, gradient.tag)
        else:
            gradient.value = grad
            waiting.append(gradient)
        return grad.new_zeros(()).expand(gradient.shape), None


class _Dequeue(Function):
    """Forward: nothing. Backward: return the sum in place of the placeholder, and reduce it if no layer has."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, gradient: SmallGradient) -> Tensor:
        ctx.gradient = gradient
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        gradient, group = ctx.gradient, ctx.gradient.target.group
        if gradient.value is None:  # It was never queued.
            return grad, None
        queue = context_of(group).gradient_queue
        if gradient.starts_at_once:
            ops.wait_(gradient.value, group.handle)
        elif gradient in queue.waiting:
            taken = queue.take(group, gradient.value)
            if len(taken) == 1:
                gradient.value = _reduce_separately(gradient, gradient.value)
            else:
                _all_reduce(Bucket((0,), taken, gradient.value, taken[0].tag), group)
        total, gradient.value = gradient.value, None
        return total, None


_layer_input, _enqueue, _dequeue = map(direct, (_LayerInput, _Enqueue, _Dequeue))
