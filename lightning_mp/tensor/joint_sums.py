"""Lets the gradient of a whole tensor travel with that of a layer's input, in one all-reduce.

A norm's weight that all heads share, or a single head of keys, gets a partial gradient on each rank. Its sum is not
needed before the backward pass has reached the column layer before it, the *anchor*, which sums a gradient anyway. So
one node of the graph hands the term in, and another, which autograd runs after the anchor, collects the sum. If the
anchor has not taken the term by then, that node sums it, and so no order of the nodes can give a wrong result.

All ranks must run these nodes in one order, though their graphs differ: a rank with one head makes fewer copies than one
with two. Autograd goes by sequence numbers and breaks ties arbitrarily, so each collecting node gets a number of its own.
The all-reduce's tag also lists the terms by serial number, so that ranks in another order would get an error.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from lightning_mp._compat.autograd import direct, renumber, reserve_node_numbers
from lightning_mp._compat.dispatch import in_fake_mode, in_forward_ad, in_transform
from lightning_mp._compat.recomputation import is_recorded
from lightning_mp._compat.tensors import is_batched
from lightning_mp.comm import labels
from lightning_mp.comm.group import Group
from lightning_mp.tensor.context import context_of
from lightning_mp.tensor.placement import Copied, Partial, Replicate, Shard, of_gradient
from lightning_mp.tensor.redistribute import as_gradient, redistribute, summed

_MOST_PADDED = 1 << 14  # elements; beyond that, the zeros around a slice's gradient cost more than a collective
_MOST_TERMS = 8  # for one anchor


@dataclass(eq=False)
class Term:
    """The gradient of a whole tensor that was used under `target`."""

    target: Copied | Shard
    shape: torch.Size
    tag: str
    value: Tensor | None = None  # this rank's while it waits, and then the sum

    def write(self, flat: Tensor) -> None:
        target, value, whole = self.target, self.value, flat.view(self.shape)
        assert value is not None
        if isinstance(target, Shard):
            target.cut.put(whole.zero_(), target.axis, target.group.rank, value)
        else:
            whole.copy_(value)

    def alone(self, value: Tensor) -> Tensor:
        return redistribute(value, of_gradient(self.target), Replicate(self.target.group), self.tag)


class JointSum:
    """The memory for one all-reduce of a layer's `own` gradient, which is yet to be written, and of the `terms`."""

    def __init__(self, terms: Sequence[Any], shape: Sequence[int], tag: str) -> None:
        sizes = [math.prod(shape), *(term.shape.numel() for term in terms)]
        self.flat = terms[0].value.new_empty(sum(sizes))
        own, *self._parts = self.flat.split_with_sizes(sizes)
        self.own, self._terms = own.view(shape), terms
        self.tag = f"{tag}, with others ({labels.combined([term.tag for term in terms])})"
        for term, part in zip(terms, self._parts):
            term.write(part)

    def hand_out(self) -> Tensor:
        """Once `flat` has been summed. Returns `own`. The terms get copies, since those may become a `.grad`."""
        for term, part in zip(self._terms, self._parts):
            term.value = part.view(term.shape).clone()
        return self.own


def beside(shape: Sequence[int], grads: Sequence[Tensor], group: Group, tag: str) -> JointSum | None:
    """For an anchor's gradient of this shape, which is computed from `grads`. None if no term can travel with it."""
    if not context_of(group).terms or not all(map(_can_be_joined, grads)):
        return None
    terms = _take_terms(group, grads[0])
    return JointSum(terms, shape, tag) if terms else None


def _take_terms(group: Group, like: Tensor) -> list[Term]:
    """Those that are waiting, and can travel with `like`."""
    waiting, kind = context_of(group).terms, (group, like.dtype, like.device)
    found = [term for term in waiting if (term.target.group, term.value.dtype, term.value.device) == kind]
    if found:
        waiting[:] = [term for term in waiting if term not in found]
    return found


def set_anchor(group: Group) -> None:
    """Just before the node is made that sums the gradient of a layer's input."""
    context_of(group).before_anchor = reserve_node_numbers(_MOST_TERMS)


def as_anchor(tensor: Tensor, target: Copied, tag: str) -> Tensor:
    """`redistribute` from `Replicate`, for a layer's input."""
    if not _is_plain():
        return redistribute(tensor, Replicate(target.group), target, tag)
    set_anchor(target.group)
    return _anchor(tensor, target.group, f"gradient of {tag}")


def with_anchor(tensor: Tensor, target: Copied | Shard, tag: str) -> Tensor:
    """`redistribute` from `Replicate`, for a tensor whose gradient can wait for the last anchor, if there is one."""
    context = context_of(target.group)
    numbers = context.before_anchor
    if not numbers and isinstance(target, Copied):
        return as_anchor(tensor, target, tag)
    if not numbers or not _is_plain() or (isinstance(target, Shard) and tensor.numel() > _MOST_PADDED):
        return redistribute(tensor, Replicate(target.group), target, tag)
    context.terms_made += 1
    term = Term(target, tensor.shape, f"gradient of {tag} (term {context.terms_made})")
    collected = _collect(tensor, term)
    renumber(collected.grad_fn, numbers.pop(0))  # it runs after the anchor, and later terms run first
    return _hand_in(collected, term)


def _is_plain() -> bool:
    return not (is_recorded() or in_fake_mode() or in_transform() or in_forward_ad())


def _can_be_joined(grad: Tensor) -> bool:
    """Not if this pass is itself being differentiated, or is many passes in one."""
    return not torch.is_grad_enabled() and not is_batched(grad) and _is_plain()


def _sum_with_terms(grad: Tensor, group: Group, tag: str) -> Tensor:
    joint = beside(grad.shape, [grad], group, tag)
    if joint is None:
        return redistribute(grad, Partial(group), Replicate(group), tag)
    joint.own.copy_(grad)
    summed(joint.flat, group, joint.tag, overwrite=True)
    return joint.hand_out()


class _Anchor(Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group, tag: str) -> Tensor:
        ctx.route = group, tag
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        return None if grad is None else _sum_with_terms(as_gradient(grad), *ctx.route), None, None


class _HandIn(Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, term: Term) -> Tensor:
        ctx.term = term
        ctx.set_materialize_grads(False)
        return (term.target.take(tensor) if isinstance(term.target, Shard) else tensor).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        term = ctx.term
        waiting, term.value = context_of(term.target.group).terms, None
        if term in waiting:  # from a pass that has failed
            waiting.remove(term)
        if grad is None:
            return None, None
        grad = as_gradient(grad)
        if not _can_be_joined(grad):
            return term.alone(grad), None
        term.value = grad
        waiting.append(term)
        return grad.new_zeros(()).expand(term.shape), None  # it only keeps the place


class _Collect(Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, term: Term) -> Tensor:
        ctx.term = term
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        term, group = ctx.term, ctx.term.target.group
        if term.value is None:  # it has not waited
            return grad, None
        if term in context_of(group).terms:
            terms = _take_terms(group, term.value)  # in the same order on all ranks
            if len(terms) == 1:
                term.value = term.alone(term.value)
            else:
                joint = JointSum(terms, (0,), terms[0].tag)
                summed(joint.flat, group, joint.tag, overwrite=True)
                joint.hand_out()
        total, term.value = term.value, None
        return total, None


_anchor, _hand_in, _collect = map(direct, (_Anchor, _HandIn, _Collect))
