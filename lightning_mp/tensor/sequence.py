"""Sequence parallelism: a row layer reduce-scatters its output by tokens, and a column layer all-gathers them again.

The calls in between work on those shards by the usual rules. A column layer saves only the local shard of its input,
and all-gathers it once more for its weight's gradient.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import mul
from typing import Any

import torch
from torch import Tensor

from lightning_mp._compat.dispatch import in_dispatch_mode
from lightning_mp.comm.group import Group
from lightning_mp.tensor import cut as cuts
from lightning_mp.tensor import joint_sums, products
from lightning_mp.tensor.placement import Copied, Partial, Shard
from lightning_mp.tensor.products import autocast_dtype, autocast_to
from lightning_mp.tensor.redistribute import redistribute, start_all_gather, start_reduce_scatter, tracked
from lightning_mp.tensor.sharded import ShardedTensor, to_local, trusts_version, wrap


def token_sharding(x: Tensor, group: Group) -> Shard | None:
    """Returns a sharding along the longest token axis of a layer's input, or None if it has fewer tokens than ranks."""
    leading = x.shape[:-1]
    sizes = _unfolded(x) if len(leading) == 1 else leading
    axis = max(range(len(sizes)), key=sizes.__getitem__, default=None)
    if axis is None or sizes[axis] < group.size or 0 in sizes:
        return None
    cut = cuts.even(int(sizes[axis]), group.size)  # This ties a compiled graph to one length.
    if len(sizes) == len(leading):
        return Shard(group, axis, cut)
    folded = cuts.reshaped(cut, axis, tuple(map(int, sizes)), (int(leading[0]),))
    return None if folded is None else Shard(group, *folded)


def _unfolded(x: Tensor) -> Sequence[int]:
    """Returns the axes that a reshape has merged into the rows of a matrix. The output is likely to get them back."""
    sizes = x.reshaped_from if isinstance(x, ShardedTensor) else ()
    count = next((n for n, rows in enumerate(accumulate(sizes, mul), 1) if rows == x.shape[0]), None)
    return x.shape[:1] if count is None else sizes[:count]


def row(x: Tensor, weight: Tensor, bias: Tensor | None, tokens: Shard, name: str) -> ShardedTensor:
    """Returns the sum of all ranks' products, sharded by `tokens`."""
    (group, axis, cut), label = tokens, f"the output of {name}"
    y = products.local(x, weight, None, group)
    y = redistribute(y, Partial(group), tokens, f"{label}, by tokens ({axis}, {cut.block}, {cut.tiles})")
    if bias is not None:
        products.add_bias(y, to_local(bias, Copied(group), f"the bias of {name}"))
    return wrap(y, tokens, label=label)


def is_by_tokens(x: Any, group: Group) -> bool:
    """Returns whether `column` serves this input. Without a gradient, a plain all-gather does as well."""
    return isinstance(x, ShardedTensor) and x.sharding.group is group and x.sharding.axis < x.ndim - 1 and tracked(x)


def column(x: ShardedTensor, weight: Tensor, bias: Tensor | None, name: str) -> Tensor:
    """Returns this rank's features of all tokens. The layers that read `x` use the same collectives for it."""
    dtype, group, cache = autocast_dtype(weight), x.sharding.group, x.context.gathered_inputs
    weight, bias = autocast_to(weight, dtype), autocast_to(bias, dtype)
    joint_sums.open_bucket(group)  # No gradient joins a reduce-scatter, but none should wait for an earlier layer.
    shows_edits = trusts_version(x.local) and not x.context.mirrors
    if shows_edits and (found := cache.find(x, weight.dtype)) is not None:
        shard, gathered, column_input = found
        return products.linear(shard, weight, bias, gathered, (group, column_input, 1, None))
    shard, column_input = autocast_to(x.local, dtype), _ShardedInput(x.sharding, f"the input of {name}")
    y, gathered = products.linear(shard, weight, bias, None, (group, column_input, 1, None))
    cache.leave(x, weight.dtype, (shard, gathered, column_input))
    return y


@dataclass(eq=False)
class _ShardedInput:
    """The `ColumnInput` of all layers that read one tensor which is sharded by tokens."""

    tokens: Shard
    tag: str
    gathered: Tensor | None = None  # It lives from the first of their backward passes that needs it until the last.

    def to_copied(self, x: Tensor) -> Tensor:
        return redistribute(x, self.tokens, Copied(self.tokens.group), f"gathering {self.tag}")

    def start_to_copied(self, x: Tensor, grad: Tensor) -> Callable[[], Tensor]:
        tag, known = f"gathering {self.tag} again", self.gathered
        if torch.is_grad_enabled():  # This pass is itself being differentiated.
            return lambda: redistribute(x, self.tokens, Copied(self.tokens.group), tag)
        if known is not None:
            return lambda: known
        wait = start_all_gather(x.detach(), self.tokens, tag, None) if _can_overlap(grad) else None

        def finish() -> Tensor:
            self.gathered = wait() if wait else redistribute(x, self.tokens, Copied(self.tokens.group), tag)
            return self.gathered

        return finish

    def gradient_buffer(self, shape: tuple[int, int], grads: list[Tensor]) -> None:
        return None

    def start_reduce(self, dx: Tensor, shape: torch.Size) -> Callable[[Tensor | None], Any]:
        self.gathered = None
        if not _can_overlap(dx):
            return lambda _: self.reduce(dx.view(shape))
        wait = start_reduce_scatter(dx.view(shape), self.tokens, f"gradient of {self.tag}")
        return lambda _: wait()

    def reduce(self, dx: Tensor | None) -> Tensor | None:
        self.gathered, tag = None, f"gradient of {self.tag}"
        return None if dx is None else redistribute(dx, Partial(self.tokens.group), self.tokens, tag)


def _can_overlap(grad: Tensor) -> bool:
    """Returns whether a collective may run in the background, where autograd and dispatch modes do not see it."""
    return not (torch.is_grad_enabled() or products.is_transformed(grad) or in_dispatch_mode())
