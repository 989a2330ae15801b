"""Indexing along a split axis. On a graph, a lookup by edge gathers the nodes, and a sum over edges scatters them."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_mp.tensor.context_parallel.formats import order_for_kernels
from lightning_mp.tensor.context_parallel.moving import Moved, evenly, is_long, long_axis
from lightning_mp.tensor.context_parallel.rules import is_split_along, sample_rule
from lightning_mp.tensor.cut import Cut
from lightning_mp.tensor.descriptions import Aligned, Call, Composite, Description, Indexed, describe, kept
from lightning_mp.tensor.fallback import name_of
from lightning_mp.tensor.local_call import LocalCall, Output
from lightning_mp.tensor.placement import Partial, Replicate, Shard
from lightning_mp.tensor.redistribute import redistribute
from lightning_mp.tensor.sharded import ShardedTensor, to_local, wrap

_INDICES = (torch.int64, torch.int32)


def _lookup(call: Call, x: Any, axis: int, index: Any) -> Moved:
    """Describes a call that puts the axes of `index` in place of one axis of `x`. Its result is split as `index` is."""
    after = x.ndim - 1 - axis
    of_index = range(-after - index.ndim, -after)
    axes = {id(x): [*range(of_index.start - axis, of_index.start), None, *range(-after, 0)], id(index): of_index}
    aligned, output = Aligned(call, call.tensors(), [axes[id(each)] for each in call.tensors()]), None
    if isinstance(index, ShardedTensor) and index.sharding.cut.complete:
        output = index.sharding._replace(axis=of_index[index.sharding.axis])
    elif is_split_along(x, [axis]) and index.numel() * (group := x.sharding.group).size >= x.shape[axis]:
        edges = long_axis(index.shape, range(index.ndim), group)
        output = None if edges is None else evenly(group, of_index[edges], index.shape[edges])
    return Moved(call, aligned, output, saves_operands=False)


@sample_rule("index_select")
def _index_select(call: Call, input: Tensor, dim: int, index: Tensor) -> Moved | None:
    return _lookup(call, input, range(input.ndim)[dim], index) if index.ndim == 1 and index is not input else None


@sample_rule(F.embedding)
def _embedding(call: Call, input: Tensor, weight: Tensor, **options: Any) -> Description | None:
    is_plain = options["max_norm"] is None and not options["scale_grad_by_freq"] and not options["sparse"]
    return _lookup(call, weight, 0, input) if is_plain and weight.ndim == 2 else None


@sample_rule("__getitem__")
def _getitem(call: Call, x: Tensor, index: Any) -> Description | None:
    usual, items = describe(call.func, call.args, {}), list(index) if isinstance(index, tuple) else [index]
    if isinstance(usual, Indexed):
        return _slice(usual)
    tensors = [each for each in items if isinstance(each, Tensor)]
    if tensors and not any(each.ndim or each.dtype not in _INDICES for each in tensors):  # They act as numbers do.
        return Composite(lambda: NotImplemented if usual is None else usual.run())
    others = [each for each in items if not isinstance(each, Tensor)]
    are_whole = all(each is ... or (isinstance(each, slice) and each == slice(None)) for each in others)
    if len(tensors) != 1 or tensors[0].dtype not in _INDICES or tensors[0] is x or not are_whole:
        return None
    place = next(place for place, each in enumerate(items) if each is tensors[0])
    return _lookup(call, x, place + (x.ndim - len(items) if ... in items[:place] else 0), tensors[0])


@sample_rule("select")
def _select(call: Call, x: Tensor, dim: int, index: int) -> Description | None:
    usual = describe(call.func, call.args, call.kwargs)
    return _slice(usual) if isinstance(usual, Indexed) else None


def _slice(usual: Indexed) -> Description:
    """Serves one index of the split axis, such as the first token, and slices with a step."""
    x, index = usual.tensor, list(usual.index)
    if not isinstance(x, ShardedTensor):
        return usual
    group, axis, cut = x.sharding
    place = [place for place, item in enumerate(index) if item is not None][axis]
    item, new_axis = index[place], sum(item is None or isinstance(item, slice) for item in index[:place])
    if not isinstance(item, slice):  # Only that index is gathered.
        index[place] = slice(item % cut.size, item % cut.size + 1)
        return Composite(lambda: x[tuple(index)].squeeze(new_axis), verbatim=True)
    if item.step in (None, 1) or not cut.in_order or not (chosen := np.arange(*item.indices(cut.size))).size:
        return usual
    owners = cut.owners[chosen]
    new_cut = Cut(owners, group.size)
    # Kernels would not know a shard for channels-last if its last step went past its end.
    overshoots = any(count * item.step > before for count, before in zip(new_cut.counts, cut.counts))
    if overshoots and min(cut.counts) > 1 and order_for_kernels(x, "a slice") is not None:
        return usual
    own = chosen[owners == group.rank].tolist()
    start, stop = (cut.position(each, group.rank) for each in (own[0], own[-1] + 1)) if own else (0, 0)
    index[place] = slice(start, stop, item.step)
    output = Output(Shard(group, new_axis, new_cut))
    local_call = LocalCall([x.sharding], lambda shards, _: shards[0][tuple(index)], output)
    return Composite(partial(local_call.run, usual.call, [x]))


@dataclass(slots=True)
class _SumByIndex:
    """Adds `source` to `target` along the axis that `source` is split along. Each rank sums its terms from zeros."""

    call: Call
    target: Any
    index: Tensor
    source: ShardedTensor

    def run(self) -> Any:
        (group, axis, cut), target, name = self.source.sharding, self.target, name_of(self.call.func)
        index = to_local(self.index, Shard(group, axis if self.index.ndim > 1 else 0, cut), f"the indices of {name}")
        terms = self.call.on([self.source.local.new_zeros(target.shape), index, self.source.local])
        is_in_place, is_sharded = name.endswith("_"), isinstance(target, ShardedTensor)
        if is_sharded or (is_long(target.shape[axis], group) and not is_in_place):
            output = target.sharding if is_sharded else evenly(group, axis, target.shape[axis])
            total: Tensor = wrap(redistribute(terms, Partial(group), output, name), output, label=self.source.label)
        else:
            total = redistribute(terms, Partial(group), Replicate(group), name, overwrite=True)
        return target.add_(total) if is_in_place else (total + target).contiguous()  # as torch's result is


@sample_rule("index_add index_add_")
def _index_add(
    call: Call, input: Tensor, dim: int, index: Tensor, source: Any, *, alpha: Any = 1
) -> Description | None:
    axis, axes = range(input.ndim)[dim], kept(input.ndim, dim)
    shape = [len(index) if each is None else size for each, size in zip(axes, input.shape)]
    if index.ndim != 1 or list(source.shape) != shape or len(call.tensors()) != 3:
        return None
    in_place = name_of(call.func).endswith("_")
    return _sum(call, input, axis, index, source) or Aligned(
        call, call.tensors(), [axes, [None], axes], in_place=in_place
    )


@sample_rule("scatter_add scatter_add_")
def _scatter_add(call: Call, input: Tensor, dim: int, index: Tensor, src: Any) -> Description | None:
    fits = index.shape == src.shape and describe(call.func, call.args, call.kwargs) is not None
    return _sum(call, input, range(input.ndim)[dim], index, src) if fits else None


def _sum(call: Call, target: Tensor, axis: int, index: Tensor, source: Any) -> _SumByIndex | None:
    is_in_order = list(map(id, call.tensors())) == list(map(id, (target, index, source)))
    fits = is_in_order and is_split_along(source, [axis]) and source.dtype == target.dtype != torch.bool
    return _SumByIndex(call, target, index, source) if fits else None
