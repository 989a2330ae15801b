"""Connects gathered weights to autograd, without letting the graph hold their memory.

In the graph, a *placeholder* replaces the weight. It is a leaf with the shape of the gathered weight and no memory.
So autograd adds up the gradients of all uses, and hooks and `autograd.grad` see the replica's own gradient, as under
DDP. When that gradient is complete, it is reduce-scattered into the weight's `.grad`.
"""

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from lightning_mp._compat.autograd import direct
from lightning_mp._compat.recomputation import unrecorded
from lightning_mp._compat.tensors import base_of, version_or_zero
from lightning_mp.params.fsdp.access import state_of
from lightning_mp.params.placement import is_data_sharded, split_by_axis
from lightning_mp.tensor.geometry import root_of
from lightning_mp.tensor.parameters import reject_old_graph
from lightning_mp.tensor.products import autocast_dtype
from lightning_mp.tensor.redistribute import as_gradient, tracked
from lightning_mp.tensor.rules.autograd import on_shards, run_hooks
from lightning_mp.tensor.saving import NotSaving, unchanged
from lightning_mp.tensor.sharded import ReplicatedView, ShardedParameter, ShardedTensor, full_tensor, wrap


class Leaves:
    """Finds the FSDP-sharded leaf behind a view, and the placeholder of each leaf."""

    def __init__(self) -> None:
        self._placeholders: weakref.WeakValueDictionary[tuple, Tensor] = weakref.WeakValueDictionary()
        self._by_shard: weakref.WeakValueDictionary[int, ShardedTensor] = weakref.WeakValueDictionary()
        self.held: list[Tensor] = []  # the placeholders of the module's weights, so that steps need not recreate them
        self.may_have_node_hooks = False  # whether the user can reach the AccumulateGrad node of a placeholder

    def note(self, tensor: Any) -> None:
        """Remembers a leaf, before a call that may make views of it."""
        if isinstance(tensor, ShardedTensor) and tensor.requires_grad and tensor.is_leaf:
            self._by_shard.setdefault(id(tensor.local), tensor)

    def leaf_of(self, tensor: ShardedTensor) -> ShardedTensor:
        """Returns the tensor itself if it is a leaf, and otherwise the leaf that it is a view of."""
        if type(tensor) is ShardedParameter:
            return tensor
        self.note(tensor)
        leaf = self._by_shard.get(id(tensor.local if tensor.is_leaf else base_of(tensor.local)))
        if leaf is None:
            raise RuntimeError(
                f"An FSDP-sharded tensor was edited in place with {tensor.label}, which needs a gradient, "
                "and autograd cannot follow that. Make the edit under `torch.no_grad()`, or not in place."
            )
        return leaf

    def placeholder(self, tensor: ShardedTensor) -> Tensor:
        """Returns the leaf's placeholder, which lives as long as a graph or anything else refers to it."""
        local = tensor.local
        placeholder = self._placeholders.get(key := (id(local), local.dtype, local.device))
        if placeholder is None:
            in_replica, over_replicas = split_by_axis(tensor.sharding)
            assert over_replicas is not None
            with unrecorded():
                placeholder = local.new_zeros(()).expand(over_replicas.shape_of(local.shape)).requires_grad_()
            hook, label = partial(_run_users_hooks, tensor), tensor.label
            placeholder.register_hook(hook if in_replica is None else on_shards(hook, in_replica, lambda: label))
            placeholder.register_post_accumulate_grad_hook(partial(_accumulated, tensor, local))
            self._placeholders[key] = placeholder
        return placeholder


def _run_users_hooks(tensor: ShardedTensor, grad: Tensor | None) -> Tensor | None:
    hooks = getattr(tensor, "hooks", (None, None))[0]
    return run_hooks(hooks, grad) if hooks else None


def _accumulated(tensor: ShardedTensor, local: Tensor, placeholder: Tensor) -> None:
    """Moves a placeholder's gradient to its weight: averaged in a training step, and otherwise as it is."""
    grad, placeholder.grad = placeholder.grad, None
    if getattr(tensor, "local", None) is not local:
        reject_old_graph(placeholder)
    if grad is None or not local.requires_grad:
        return
    fsdp, hooks = state_of(tensor), getattr(tensor, "hooks", (None, None))[1]
    if grad.requires_grad or tensor.own_grad is not None or not fsdp.reduce(tensor, as_gradient(grad)):
        full, before = full_tensor(_as_sharded(grad, tensor), "a replica's own gradient"), tensor.grad
        tensor.own_grad = full if before is None else full + full_tensor(before)
    elif hooks or fsdp.leaves.may_have_node_hooks:
        fsdp.scheduler.finish_reductions()
    for hook in list((hooks or {}).values()):
        hook(tensor)


class _Gathered(Function):
    """Returns the gathered value in the forward pass, and gives its gradient to the placeholder in the backward."""

    @staticmethod
    def forward(ctx: Any, placeholder: Tensor, value: list[Tensor]) -> Tensor:
        ctx.placeholder = placeholder
        ctx.set_materialize_grads(False)
        return value.pop()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return grad, None


_gathered = direct(_Gathered)


def _as_sharded(value: Tensor, like: ShardedTensor) -> Tensor:
    """Wraps a gathered value as the tensor that `like` would be without FSDP."""
    sharding = split_by_axis(like.sharding)[0]
    if sharding is None:
        return value
    tensor = wrap(value, sharding, label=like.label)
    tensor.gathers_output = like.gathers_output
    return tensor


def in_graph(tensor: ShardedTensor) -> Tensor:
    """Returns the tensor whose gradient to request from autograd in place of that of `tensor`."""
    if not tensor.is_leaf:
        raise RuntimeError(
            f"Cannot follow the gradient of this view of {tensor.label}, which FSDP shards. Use its `.clone()`."
        )
    if not tensor.requires_grad:
        return torch.zeros(())  # This makes torch raise its usual error.
    return _as_sharded(state_of(tensor).leaves.placeholder(tensor), tensor)


def gather(tensor: ShardedTensor, cache: bool = True) -> Tensor:
    """Returns the tensor as it would be without FSDP. The result is differentiable, and must not be edited."""
    return _gather(tensor, None, cache)[0]


def _gather(tensor: ShardedTensor, dtype: torch.dtype | None, cache: bool) -> tuple[Tensor, Tensor, ShardedTensor]:
    """Gathers the tensor's base, and repeats on it the calls that made the tensor a view.

    Returns that view, the gathered base, and the base.
    """
    fsdp, calls = state_of(tensor), () if tensor.lineage is None else tensor.lineage.calls
    is_tracked = tracked(tensor)
    with unrecorded():
        root = fsdp.leaves.leaf_of(tensor) if is_tracked else root_of(tensor)
        if is_tracked and root.lineage is not None:
            calls = calls[len(root.lineage.calls) :]
        value = fsdp.gather(root, dtype, cache).detach()
        if is_tracked:
            value = _gathered(fsdp.leaves.placeholder(root), [value])
    result: Any = _as_sharded(value, root)
    for func, args, kwargs, piece in calls:
        result = func(result, *args, **kwargs)
        result = result if piece is None else result[piece]
    return result, value, root


class Gathering(NotSaving):
    """Gathers the operands of one call. Autograd does not save them: the backward pass gathers them again."""

    def use(self, operand: Any, autocast: bool = False) -> Any:
        """Gathers an operand if it is FSDP-sharded. With `autocast`, its shards are first cast as autocast would."""
        if not is_data_sharded(operand):
            return operand
        if isinstance(operand, ReplicatedView):
            return full_tensor(operand, "a call on FSDP-sharded weights")
        dtype = autocast_dtype(operand) if autocast and operand.dtype == torch.float32 else None
        result, value, root = _gather(operand, dtype, cache=True)
        self.add(value, partial(_gather_again, root, root.local, version_or_zero(root.local), dtype))
        return result


def _gather_again(root: ShardedTensor, local: Tensor, version: int, dtype: torch.dtype | None) -> Tensor:
    if getattr(root, "local", None) is not local:
        reject_old_graph(local)
    unchanged(local, version, root.label)
    return state_of(root).gather(root, dtype)
