"""Sequence parallelism: a row layer leaves each rank a share of the tokens, and a column layer gathers them again.

What lies in between works on those shares by the usual rules. A column layer saves only the share of its input, and
gathers it once more for its weight's gradient.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import mul
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from lightning_mp._compat.autograd import direct
from lightning_mp._compat.dispatch import in_dispatch_mode, in_forward_ad, in_transform
from lightning_mp._compat.tensors import is_batched
from lightning_mp.comm.group import Group
from lightning_mp.tensor import cut as cuts
from lightning_mp.tensor import joint_sums, products
from lightning_mp.tensor.placement import Copied, Partial, Shard
from lightning_mp.tensor.products import as_matrix, autocast_dtype, autocast_to, of_parameters
from lightning_mp.tensor.redistribute import redistribute, start_all_gather, start_reduce_scatter, tracked
from lightning_mp.tensor.sharded import ShardedTensor, to_local, trusts_version, wrap


def shares_of(x: Tensor, group: Group) -> Shard | None:
    """How to divide the tokens of a layer's input: along their longest axis. None if that is shorter than the ranks."""
    leading = x.shape[:-1]
    sizes = _unfolded(x) if len(leading) == 1 else leading
    axis = max(range(len(sizes)), key=sizes.__getitem__, default=None)
    if axis is None or sizes[axis] < group.size or 0 in sizes:
        return None
    cut = cuts.even(int(sizes[axis]), group.size)  # a compiled graph is then for this length alone
    if len(sizes) == len(leading):
        return Shard(group, axis, cut)
    folded = cuts.reshaped(cut, axis, tuple(map(int, sizes)), (int(leading[0]),))
    return None if folded is None else Shard(group, *folded)


def _unfolded(x: Tensor) -> Sequence[int]:
    """The axes that a reshape has merged into the rows of this matrix. The output is likely to get them back."""
    sizes = x.reshaped_from if isinstance(x, ShardedTensor) else ()
    count = next((n for n, rows in enumerate(accumulate(sizes, mul), 1) if rows == x.shape[0]), None)
    return x.shape[:1] if count is None else sizes[:count]


def row(x: Tensor, weight: Tensor, bias: Tensor | None, tokens: Shard, name: str) -> ShardedTensor:
    """The sum of all ranks' products, of which each gets its `tokens`."""
    (group, axis, cut), label = tokens, f"the output of {name}"
    terms = products.local(x, weight, None, group)
    y = redistribute(terms, Partial(group), tokens, f"{label}, by tokens ({axis}, {cut.block}, {cut.tiles})")
    if bias is not None:
        y.add_(autocast_to(to_local(bias, Copied(group), f"the bias of {name}"), autocast_dtype(y)))
    return wrap(y, tokens, label=label)


def is_by_tokens(x: Any, group: Group) -> bool:
    """Whether `column` is for this input."""
    return isinstance(x, ShardedTensor) and x.sharding.group is group and x.sharding.axis < x.ndim - 1 and tracked(x)


@dataclass(eq=False)
class _Input:
    """What the backward passes of the layers that read one input have in common."""

    tokens: Shard
    tag: str
    whole: Tensor | None = None  # from the first of them that needs it until the last

    def start_gathering(self, share: Tensor, is_plain: bool) -> Callable[[], Tensor]:
        tag, known = f"gathering {self.tag} again", self.whole
        if torch.is_grad_enabled():  # this pass is itself being differentiated
            return lambda: redistribute(share, self.tokens, Copied(self.tokens.group), tag)
        if known is not None:
            return lambda: known
        wait = start_all_gather(share.detach(), self.tokens, tag, None) if is_plain else None

        def finish() -> Tensor:
            self.whole = wait() if wait else redistribute(share, self.tokens, Copied(self.tokens.group), tag)
            return self.whole

        return finish

    def start_scattering(self, terms: Tensor, is_plain: bool) -> Callable[[], Tensor]:
        tag = f"gradient of {self.tag}"
        if is_plain:
            return start_reduce_scatter(terms, self.tokens, tag)
        return lambda: redistribute(terms, Partial(self.tokens.group), self.tokens, tag)


class _Tap(NamedTuple):
    whole: Tensor
    share: Tensor
    source: _Input


def column(x: ShardedTensor, weight: Tensor, bias: Tensor | None, name: str) -> Tensor:
    """This rank's features of all tokens. The layers that read `x` share its gathers, and the sum of its gradient."""
    dtype, taps = autocast_dtype(weight), x.context.gathered_taps
    weight, bias = autocast_to(weight, dtype), autocast_to(bias, dtype)
    joint_sums.set_anchor(x.sharding.group)  # it takes no terms along, but an earlier one would keep them waiting
    shows_edits = trusts_version(x.local) and not x.context.mirrors
    if shows_edits and (tap := taps.find(x, weight.dtype)) is not None:
        return _linear(tap.share, weight, bias, tap.whole, tap.source)[0]
    share, source = autocast_to(x.local, dtype), _Input(x.sharding, f"the input of {name}")
    y, whole = _linear(share, weight, bias, None, source)
    taps.leave(x, weight.dtype, _Tap(whole, share, source))
    return y


class _Linear(Function):
    """The first layer to read an input gets no `tap`. It gathers the input, and returns that as the others' tap.

    So its backward pass comes after theirs, and sums the gradient of all of them while it computes its weight's.
    """

    @staticmethod
    def forward(
        ctx: Any, share: Tensor, weight: Tensor, bias: Tensor | None, tap: Tensor | None, source: _Input
    ) -> Any:
        group = source.tokens.group
        x = redistribute(share, source.tokens, Copied(group), f"gathering {source.tag}") if tap is None else tap
        ctx.layer, ctx.source, ctx.is_first = (x.shape, group, 1, None), source, tap is None
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(share if ctx.needs_input_grad[1] else None, weight)
        return F.linear(x, weight, bias).detach(), x if tap is None else None

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, tap_grad: Tensor | None) -> Any:
        source, shape = ctx.source, ctx.layer[0]
        if grad is None:
            source.whole = None
            return None if tap_grad is None else source.start_scattering(tap_grad, False)(), None, None, None, None
        (share, weight), grad = ctx.saved_tensors, as_matrix(grad)
        is_transformed = is_batched(grad) or in_transform() or in_forward_ad()
        is_plain = not (torch.is_grad_enabled() or is_transformed or in_dispatch_mode())
        gathered = None if share is None else source.start_gathering(share, is_plain)
        dx = grad.mm(weight.conj()) if tap_grad is None else as_matrix(tap_grad).addmm(grad, weight.conj())
        x = None if gathered is None else gathered()
        if not ctx.is_first:
            return None, *of_parameters(ctx, grad, x, weight), dx.view(shape), None
        source.whole = None
        scattered = source.start_scattering(dx.view(shape), is_plain)
        dw, db = of_parameters(ctx, grad, x, weight)
        return scattered(), dw, db, None, None


_linear = direct(_Linear)
