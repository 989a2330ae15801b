"""Takes a value from one placement to another, differentiably.

    from / to    Replicate or Copied    Shard
    Replicate    nothing                take this rank's part
    Partial      all-reduce             reduce-scatter
    Shard        all-gather             all-to-all, to another axis or another cut

The backward pass is the same function, from the target's gradient to the source's. So gradients of any order work.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad

from lightning_mp._compat.autograd import direct
from lightning_mp._compat.dispatch import in_dispatch_mode, in_fake_mode, in_forward_ad
from lightning_mp._compat.recomputation import is_recorded, unrecorded
from lightning_mp._compat.tensors import is_batched, with_batch, without_batch
from lightning_mp.comm import ops
from lightning_mp.comm.group import Group
from lightning_mp.tensor import ranges
from lightning_mp.tensor.context import find_context
from lightning_mp.tensor.placement import Copied, Partial, Placement, Shard, of_gradient

Order = Sequence[int] | None  # a tensor's axes from the outermost in memory to the innermost; None is their own order
TAKES_SPARSE = "_lightning_mp_takes_sparse_gradients"  # an attribute of a local shard: see `sparse.py`
_PIECE_BYTES = 1 << 20
_WORTH_A_COPY = 1 << 13  # from this many elements, copying a shard costs more than the call that does it


def tracked(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def redistribute(
    local: Tensor, source: Placement, target: Placement, tag: str, order: Order = None, overwrite: bool = False
) -> Tensor:
    """Returns this rank's tensor under `target`. If that needs no collective, it may share the memory of `local`.

    An all-gather or an all-to-all lays its result out in `order`. With `overwrite`, an all-reduce may sum into `local`.
    """
    if is_batched(local):
        plain, level = without_batch(local)
        source, target = (
            each._replace(axis=each.axis + 1) if isinstance(each, Shard) else each for each in (source, target)
        )
        return with_batch(redistribute(plain, source, target, tag), level)
    if in_forward_ad() and (dual := forward_ad.unpack_dual(local)).tangent is not None:
        return forward_ad.make_dual(*(redistribute(each, source, target, tag, order) for each in dual))
    if tracked(local):
        moved = _differentiably(local, source, target, tag, order, overwrite)
        return editable(moved) if isinstance(source, (Partial, Shard)) else moved
    return _move(local, source, target, tag, order, overwrite)


def editable(result: Tensor) -> Tensor:
    """Makes a custom Function's result editable in place.

    A user's tensor subclass turns it into a view, which is not.
    """
    return result if type(result) is Tensor or in_fake_mode() else result.clone()


def summed(terms: Tensor, group: Group, tag: str, overwrite: bool = False) -> Tensor:
    """All-reduces `terms`, without gradient."""
    if not in_dispatch_mode():
        return _summed(terms, group, tag, overwrite)
    overwrite = overwrite and not is_recorded() and not in_fake_mode()  # a recomputation may reuse `terms`
    with unrecorded():
        return _summed(terms, group, tag, overwrite)


def _summed(terms: Tensor, group: Group, tag: str, overwrite: bool) -> Tensor:
    if overwrite and terms.is_contiguous():
        ops.all_reduce_(terms, group.handle, tag)
        return terms
    return ops.all_reduce(terms, group.handle, tag)


def as_gradient(grad: Any) -> Tensor:
    """Returns the gradient as an ordinary, dense tensor.

    A hook or a custom Function may return a sharded or sparse one.
    """
    grad = grad.gathered() if hasattr(grad, "gathered") else grad
    return grad if grad.layout == torch.strided else grad.to_dense()


def gather(local: Tensor, shard: Shard, tag: str, receiver: int = 0, order: Order = None) -> Tensor | None:
    """Gathers the full tensor on one rank of the group, without gradient. The other ranks get None.

    If the shards must be interleaved, they travel in pieces, so that the receiver never holds the tensor twice.
    """
    sizes = shard.shape_of(local.shape)
    others = [axis for axis in range(local.ndim) if axis != shard.axis]
    full_bytes = math.prod(sizes) * local.itemsize
    if not others or not full_bytes or (order is None and (lies_by_rank(sizes, shard) or full_bytes <= _PIECE_BYTES)):
        return _gather(local, shard, tag, receiver)
    axis, full = max(others, key=sizes.__getitem__), None
    if shard.group.rank == receiver:
        layout = tuple(order or range(local.ndim))
        full = torch.empty_permuted(sizes, layout, dtype=local.dtype, device=local.device)
    length = max(_PIECE_BYTES * sizes[axis] // full_bytes, 1)
    for number, piece in enumerate(local.detach().split(length, axis)):
        gathered = _gather(piece, shard, tag, receiver)
        if full is not None and gathered is not None:
            full.narrow(axis, number * length, piece.shape[axis]).copy_(gathered)
        del gathered  # before the next piece arrives
    return full


def _gather(local: Tensor, shard: Shard, tag: str, receiver: int) -> Tensor | None:
    (group, axis, cut), counts = shard, shard.elements(local.shape)
    if cut.in_order or counts.largest >= _WORTH_A_COPY:
        parts = group.gather(local.detach(), counts, receiver, tag)
        return None if parts is None else _join(parts, local.shape, shard, None)
    # Small interleaved shards travel with the sharded axis first, so that the receiver can order all with one call.
    rows = local.detach().movedim(axis, 0)
    if (parts := group.gather(rows, counts, receiver, tag)) is None:
        return None
    places = torch.from_numpy(cut.owners.argsort(kind="stable").argsort()).to(parts.device)
    return parts.view(cut.size, *rows.shape[1:]).movedim(0, axis).index_select(axis, places).contiguous()


def start_all_gather(local: Tensor, shard: Shard, tag: str, order: Order) -> Callable[[], Tensor]:
    """Starts an all-gather, without gradient. Returns a function that waits for the full tensor."""
    shape, wait = local.shape, shard.group.start_all_gather(local, shard.elements(local.shape), tag)
    return lambda: _join(wait(), shape, shard, order)


def start_reduce_scatter(terms: Tensor, shard: Shard, tag: str) -> Callable[[], Tensor]:
    """Starts a reduce-scatter, without gradient. Returns a function that waits for the local shard."""
    shape = shard.shape_of(terms.shape, shard.group.rank)
    wait = shard.group.start_reduce_scatter(_by_rank(terms, shard), shard.elements(shape), tag)
    return lambda: wait().view(shape).detach()


def with_mean_gradient(local: Tensor, ranks: int) -> Tensor:
    """Marks a weight that several ranks use in their own losses, so that it gets the mean gradient, as under DDP."""
    return _mean_gradient(local, ranks) if tracked(local) else local


class _Redistribute(Function):
    @staticmethod
    def forward(
        ctx: Any, local: Tensor, source: Placement, target: Placement, tag: str, order: Order, overwrite: bool
    ) -> Tensor:
        ctx.route, ctx.keeps_sparse = (source, target, tag), getattr(local, TAKES_SPARSE, False)
        # A missing gradient stays missing, since an optimizer treats zeros differently. But ranks with their own
        # samples may differ in which gradients are missing, and all of them must join the collective.
        ctx.set_materialize_grads(_have_own_samples(source, target))
        return _move(local.detach(), source, target, tag, order, overwrite).detach()

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Tensor | None, ...]:
        if grad is not None:
            source, target, tag = ctx.route
            grad = grad if ctx.keeps_sparse and grad.is_sparse else as_gradient(grad)
            grad = redistribute(grad, of_gradient(target), of_gradient(source), f"gradient of {tag}")
        return grad, None, None, None, None, None


class _MeanGradient(Function):
    """Forward: the identity. Backward: divides by the number of ranks."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, ranks: int) -> Tensor:
        ctx.ranks = ranks
        return local.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        # Dividing in place is safe, since the gradient comes fresh from the one operation that used the weight.
        return grad / ctx.ranks if torch.is_grad_enabled() else grad.div_(ctx.ranks), None


_differentiably, _mean_gradient = direct(_Redistribute), direct(_MeanGradient)


def _have_own_samples(source: Placement, target: Placement) -> bool:
    context = find_context(source.group)
    if isinstance(source, Shard) and isinstance(target, Copied):  # each rank uses the others' shards in its own loss
        return context is None or context.sample_group is not source.group
    return context is not None and context.splits_samples


def _move(local: Tensor, source: Placement, target: Placement, tag: str, order: Order, overwrite: bool) -> Tensor:
    if not isinstance(source, (Partial, Shard)):
        return target.take(local) if isinstance(target, Shard) else local
    with unrecorded():
        local = local.detach() if local.requires_grad else local
        if isinstance(source, Shard) and isinstance(target, Shard):
            return _all_to_all(local, source, target, tag, order)
        if isinstance(source, Shard):
            parts = ops.all_gather(local, source.elements(local.shape), source.group.handle, tag)
            return _join(parts, local.shape, source, order)
        if isinstance(target, Shard):
            own = ops.reduce_scatter(_by_rank(local, target), target.elements(local.shape), source.group.handle, tag)
            return own.view(target.shape_of(local.shape, target.group.rank)).detach()
    return summed(local, source.group, tag, overwrite)


def _all_to_all(local: Tensor, source: Shard, target: Shard, tag: str, order: Order) -> Tensor:
    if source.axis == target.axis:
        return ranges.fetch(local, ranges.route(source, local.ndim, ranges.of_cut(target.cut)), tag, order)
    group = source.group
    shape, fullest = target.shape_of(local.shape, group.rank), list(local.shape)
    fullest[source.axis], fullest[target.axis] = source.cut.counts.largest, target.cut.counts.largest
    sent, received = target.elements(local.shape), source.elements(shape)
    largest, total = math.prod(fullest), math.prod(source.shape_of(local.shape))
    parts = ops.all_to_all(_by_rank(local, target), sent, received, largest, total, group.handle, tag)
    return _join(parts, shape, source, order)


def lies_by_rank(shape: Sequence[int], shard: Shard) -> bool:
    """Returns whether the flattened shards, concatenated in rank order, are the contiguous full tensor."""
    return shard.cut.in_order and all(size == 1 for size in shape[: shard.axis])


def _by_rank(full: Tensor, shard: Shard) -> Tensor:
    """Flattens a full tensor into the send buffer of a collective: the first rank's shard, then the second's, and so
    on.
    """
    if lies_by_rank(full.shape, shard):
        return full.reshape(-1)
    if shard.cut.in_order:
        parts = _stacked_runs(full, shard)
    else:
        parts = [shard.cut.take(full, shard.axis, rank) for rank in range(shard.cut.ranks)]
    flat = full.new_empty(full.numel())
    for target, part in zip(flat.split_with_sizes([part.numel() for part in parts]), parts):
        target.view(part.shape).copy_(part)
    return flat


def _join(parts: Tensor, shape: Sequence[int], shard: Shard, order: Order) -> Tensor:
    """The inverse of `_by_rank`: builds the full tensor from a receive buffer. `shape` is that of any shard."""
    sizes = shard.shape_of(shape)
    if order is None and lies_by_rank(sizes, shard):
        return parts.view(sizes).detach()  # autograd then allows edits in place
    if order is None:
        full = parts.new_empty(sizes)  # under `vmap` this keeps the batch axis
    else:
        full = torch.empty_permuted(sizes, tuple(order), dtype=parts.dtype, device=parts.device)
    if shard.cut.in_order:  # this takes a few copies, however many ranks there are
        stacks = _stacked_runs(full, shard)
        for stack, part in zip(stacks, parts.split_with_sizes([each.numel() for each in stacks])):
            stack.copy_(part.view(stack.shape))
        return full
    for rank, part in enumerate(parts.split_with_sizes(shard.elements(shape))):
        shard.cut.put(full, shard.axis, rank, part.view(shard.shape_of(shape, rank)))
    return full


def _stacked_runs(full: Tensor, shard: Shard) -> list[Tensor]:
    """Returns one view for each run of ranks with equally large shards. The view's first axis goes over those ranks."""
    runs, axis = shard.cut.counts.runs, shard.axis % full.ndim
    spans = full.split_with_sizes([size * ranks for size, ranks in runs], axis)
    return [span.unflatten(axis, (ranks, size)).movedim(axis, 0) for span, (size, ranks) in zip(spans, runs)]
