"""Sharded layers that take and return this rank's samples. A slice's gradient is the mean over the ranks' losses."""

import math
import weakref
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from lightning_mp._compat.autograd import forward_grad_enabled
from lightning_mp._compat.tensors import version_of
from lightning_mp.tensor.layerwise.meetings import Meetings
from lightning_mp.tensor.layerwise.tape import Modes, PendingTensor, Tape
from lightning_mp.tensor.placement import Copied, Partial, Shard
from lightning_mp.tensor.redistribute import redistribute, with_mean_gradient
from lightning_mp.tensor.rules.dense import Dense, Lookup
from lightning_mp.tensor.sharded import ShardedParameter, ShardedTensor, full_tensor, local_tensor, sharding_of


class _Gathered(NamedTuple):
    """The input of the last column layer. The next one may read the same, as q, k and v do."""

    source: weakref.ref
    version: int
    modes: Modes
    value: Tensor  # (all samples, features)

    def serves(self, x: Tensor, modes: Modes) -> bool:
        return self.source() is x and self.version == version_of(x) and self.modes == modes


class _ColumnOffer(NamedTuple):
    """Each of these is done only if all ranks offer it."""

    reuse_input: bool
    defer_output: bool
    join_tape: bool


def column(step: Dense, weight: ShardedTensor) -> Tensor:
    meetings: Meetings = weight.context.layerwise
    (group, _, cut), name = weight.sharding, weight.label
    x = full_tensor(step.x, name)
    modes, shape = Modes.now(x), (*x.shape[:-1], cut.size)
    bias = step.bias if sharding_of(step.bias) == Shard(group, 0, cut) else None  # any other is added at the end
    latest = meetings.unfetched[max(meetings.unfetched)] if meetings.unfetched else None
    mine = _ColumnOffer(
        reuse_input=meetings.last_input is not None and meetings.last_input.serves(x, modes),
        defer_output=bias is step.bias and _may_defer(weight, meetings, modes),
        join_tape=latest is not None and latest.is_open(x),
    )
    samples, offers = meetings.before_layer(name, math.prod(x.shape[:-1]), tuple(mine))
    agreed = _ColumnOffer(*map(all, zip(*offers)))

    if agreed.reuse_input:
        everyones = meetings.last_input.value
    else:
        everyones = redistribute(_rows(x), samples, Copied(group), f"the input of {name}")
        can_be_followed = _may_keep(meetings, modes) and x.grad_fn is not None  # a leaf may change without a trace
        meetings.last_input = _Gathered(weakref.ref(x), version_of(x), modes, everyones) if can_be_followed else None
    y = F.linear(everyones, step.as_linear(_slice(weight)), None if bias is None else _slice(bias))

    if agreed.defer_output:
        joins = agreed.join_tape and latest is not None and not latest.is_fetched() and latest.samples == samples
        tape = latest if joins and latest is not None else Tape(meetings, samples, modes)
        return tape.begin(y, cut, shape, name)
    y = redistribute(y, Shard(group, 1, cut), samples, f"the output of {name}").view(shape)
    return y if bias is step.bias else step.with_bias(y, name)


def _may_defer(weight: ShardedTensor, meetings: Meetings, modes: Modes) -> bool:
    feeds_a_row_layer = isinstance(weight, ShardedParameter) and not weight.gathers_output
    in_custom_function = not forward_grad_enabled() and not modes.inference
    return feeds_a_row_layer and not in_custom_function and _may_keep(meetings, modes)


def _may_keep(meetings: Meetings, modes: Modes) -> bool:
    """Outside a step no meeting need follow. But a checkpoint's recomputation, wherever it runs, must do as before."""
    return meetings.in_step or modes.pack_hook is not None


def row(step: Dense, weight: ShardedTensor) -> Tensor:
    meetings: Meetings = weight.context.layerwise
    (group, _, cut), name, x = weight.sharding, weight.label, step.x
    offer = None
    if isinstance(x, PendingTensor) and x.cut is cut and not x.tape.is_fetched() and x.tape.modes == Modes.now(x):
        offer = x.tape.number, x.tape.checksum, x.slot
    else:
        x = full_tensor(x, name)
    samples, offers = meetings.before_layer(name, math.prod(x.shape[:-1]), offer)

    if isinstance(x, PendingTensor) and all(each == offer for each in offers) and not x.tape.is_fetched():
        mine = x.tape.by_features(x)
    else:
        if any(offers):  # the ranks differ: some must fetch their samples first, and the others must help
            x = full_tensor(x, name)
            meetings.before_layer(name, 0)
        mine = redistribute(_rows(x), samples, Shard(group, 1, cut), f"the input of {name}")
    y = F.linear(mine, step.as_linear(_slice(weight)))
    y = redistribute(y, Partial(group), samples, f"the output of {name}")
    return step.with_bias(y.view(*x.shape[:-1], y.shape[1]), name)


def lookup(step: Lookup, table: ShardedTensor) -> Tensor:
    tag = f"a lookup in {table.label}"
    indices = full_tensor(step.indices, tag)
    samples, _ = table.context.layerwise.before_layer(tag, indices.numel())
    everyones = redistribute(indices.reshape(-1), samples, Copied(samples.group), tag)
    y, placement = step.on_slice(everyones, _slice(table), table.sharding)
    return redistribute(y, placement, samples, tag).view(*indices.shape, table.shape[1])


def _rows(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _slice(weight: Tensor) -> Tensor:
    assert isinstance(weight, ShardedTensor)
    return with_mean_gradient(local_tensor(weight), weight.sharding.group.size)
