"""Puts a gathered weight into a replica's graph, which does not hold on to it.

A *stand-in* takes the weight's place there: a leaf with the shape of the replica's slice, and no memory. So autograd
adds up the gradients of all uses, and hooks and `autograd.grad` see the replica's own gradient, as under DDP.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.autograd import Function

from lightning_mp._compat.autograd import direct, saved_tensor_hooks
from lightning_mp._compat.recomputation import is_recomputed, unrecorded
from lightning_mp._compat.tensors import base_of, is_alias, version_or_zero
from lightning_mp.params.fsdp.shards import parted, state_of
from lightning_mp.tensor.geometry import root_of
from lightning_mp.tensor.parameters import refuse_old_graph
from lightning_mp.tensor.redistribute import as_gradient, tracked
from lightning_mp.tensor.rules.autograd import on_slices, run_hooks
from lightning_mp.tensor.sharded import ShardedParameter, ShardedTensor, full_tensor, wrap


class Graph:
    """Finds the leaves of the graphs that exist."""

    def __init__(self) -> None:
        self._stand_ins: weakref.WeakValueDictionary[tuple, Tensor] = weakref.WeakValueDictionary()
        self._leaves: weakref.WeakValueDictionary[int, ShardedTensor] = weakref.WeakValueDictionary()  # by their shares
        self.may_have_node_hooks = False  # the user can reach the AccumulateGrad node of a stand-in

    def note(self, tensor: Any) -> None:
        """Before a call that may make views of it."""
        if isinstance(tensor, ShardedTensor) and tensor.requires_grad and tensor.is_leaf:
            self._leaves.setdefault(id(tensor.local), tensor)

    def leaf_of(self, tensor: ShardedTensor) -> ShardedTensor:
        """The tensor itself, or the one that it is a view of."""
        self.note(tensor)
        leaf = self._leaves.get(id(tensor.local if tensor.is_leaf else base_of(tensor.local)))
        if leaf is None:
            raise RuntimeError(
                f"A tensor that the replicas divide was edited in place with {tensor.label}, which needs a gradient, "
                "and that cannot be followed back. Make the edit under `torch.no_grad()`, or not in place."
            )
        return leaf

    def stand_in(self, tensor: ShardedTensor) -> Tensor:
        """It lives as long as a graph that leads to it, or whoever else holds it."""
        local = tensor.local
        stand_in = self._stand_ins.get(key := (id(local), local.dtype, local.device))
        if stand_in is None:
            in_replica, shares = parted(tensor.sharding)
            assert shares is not None
            with unrecorded():
                stand_in = local.new_zeros(()).expand(shares.shape_of(local.shape)).requires_grad_()
            hook, label = partial(_run_users_hooks, tensor), tensor.label
            stand_in.register_hook(hook if in_replica is None else on_slices(hook, in_replica, lambda: label))
            stand_in.register_post_accumulate_grad_hook(partial(_accumulated, tensor, local))
            self._stand_ins[key] = stand_in
        return stand_in


def _run_users_hooks(tensor: ShardedTensor, grad: Tensor | None) -> Tensor | None:
    hooks = getattr(tensor, "hooks", (None, None))[0]
    return run_hooks(hooks, grad) if hooks else None


def _accumulated(tensor: ShardedTensor, local: Tensor, stand_in: Tensor) -> None:
    grad, stand_in.grad = stand_in.grad, None
    if getattr(tensor, "local", None) is not local:
        refuse_old_graph(stand_in)
    if grad is None or not local.requires_grad:
        return
    division, hooks = state_of(tensor), getattr(tensor, "hooks", (None, None))[1]
    if grad.requires_grad or tensor.own_grad is not None or not division.accumulate(tensor, as_gradient(grad)):
        whole, before = full_tensor(_as_sharded(grad, tensor), "a replica's own gradient"), tensor.grad
        tensor.own_grad = whole if before is None else whole + full_tensor(before)
    elif hooks or division.graph.may_have_node_hooks:
        division.exchange.finish_reductions()
    for hook in list((hooks or {}).values()):
        hook(tensor)


class _Gathered(Function):
    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, value: list[Tensor]) -> Tensor:
        ctx.stand_in = stand_in
        ctx.set_materialize_grads(False)
        return value.pop()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return grad, None


_gathered = direct(_Gathered)


def _as_sharded(value: Tensor, like: ShardedTensor) -> Tensor:
    """The replica's slice of `like`, as the tensor that the replica would have without `shard_weights`."""
    sharding = parted(like.sharding)[0]
    if sharding is None:
        return value
    tensor = wrap(value, sharding, label=like.label)
    tensor.gathers_output = like.gathers_output
    return tensor


def in_graph(tensor: ShardedTensor) -> Tensor:
    """What a backward pass is to be asked about in place of `tensor`."""
    if not tensor.is_leaf:
        raise RuntimeError(
            f"Cannot follow the gradient of this view of {tensor.label}, which the replicas divide. Use its `.clone()`."
        )
    if not tensor.requires_grad:
        return torch.zeros(())  # torch says what is wrong with that
    return _as_sharded(state_of(tensor).graph.stand_in(tensor), tensor)


def in_replica(
    tensor: ShardedTensor, dtype: torch.dtype | None = None, keep: bool = True, seen: Callable | None = None
) -> Tensor:
    """The tensor as this replica would have it without `shard_weights`, differentiably, to be read only."""
    division, calls = state_of(tensor), () if tensor.lineage is None else tensor.lineage.calls
    is_tracked = tracked(tensor)
    with unrecorded():
        if is_tracked:
            root = tensor if type(tensor) is ShardedParameter else division.graph.leaf_of(tensor)
            calls = calls[len(root.lineage.calls) :] if root.lineage is not None else calls
        else:
            root = root_of(tensor)
        value = division.gathered(root, dtype, keep).detach()
        if is_tracked:
            value = _gathered(division.graph.stand_in(root), [value])
    if seen is not None:
        seen(value, root, dtype)
    result: Any = _as_sharded(value, root)
    for func, args, kwargs, piece in calls:
        result = func(result, *args, **kwargs)
        result = result if piece is None else result[piece]
    return result


class Gathering:
    """Around one call. What that saves of the weights is gathered again for the backward pass."""

    def __init__(self) -> None:
        self._values: list[tuple[Tensor, ShardedTensor, torch.dtype | None]] = []
        self._hooks: Any = None

    def __enter__(self) -> Self:
        if torch.is_grad_enabled() and not is_recomputed():  # a checkpoint keeps nothing anyway
            self._outer = saved_tensor_hooks()
            self._hooks = torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack)
            self._hooks.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        hooks, self._hooks, self._values = self._hooks, None, []  # a graph keeps its hooks
        if hooks is not None:
            hooks.__exit__(*error)

    def use(self, tensor: ShardedTensor, dtype: torch.dtype | None = None) -> Tensor:
        return in_replica(tensor, dtype, seen=lambda *found: self._values.append(found))

    def source_of(self, tensor: Tensor) -> tuple[Tensor, ShardedTensor, torch.dtype | None] | None:
        """The gathered value whose memory the tensor shares, if any, and how that was made."""
        is_plain = type(tensor) is Tensor and tensor.layout == torch.strided
        return next((each for each in self._values if is_plain and is_alias(tensor, each[0])), None)

    def _pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        source = self.source_of(tensor)
        if source is not None and tensor.dtype == source[0].dtype and not (tensor.is_conj() or tensor.is_neg()):
            _, root, dtype = source
            geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
            return partial(_gather_again, root, root.local, version_or_zero(root.local), dtype, geometry)
        if self._outer is not None:
            return partial(self._outer[1], self._outer[0](tensor))
        return partial(_unchanged, tensor.detach(), version_or_zero(tensor), "An operand of a layer")


def _unpack(packed: Callable[[], Tensor]) -> Tensor:
    return packed()


def _unchanged(tensor: Tensor, version: int, name: str) -> Tensor:
    """autograd leaves this check to the hooks."""
    if version_or_zero(tensor) != version:
        raise RuntimeError(
            f"{name} is needed for gradient computation, and has been modified by an inplace operation since the "
            "forward pass."
        )
    return tensor


def _gather_again(root: ShardedTensor, local: Tensor, version: int, dtype: torch.dtype | None, geometry: Any) -> Tensor:
    if getattr(root, "local", None) is not local:
        refuse_old_graph(local)
    _unchanged(local, version, root.label)
    return state_of(root).gathered(root, dtype).as_strided(*geometry)
