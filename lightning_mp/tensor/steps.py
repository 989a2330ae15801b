"""What a rule says about a call. The same description runs the call on slices and guides the planner.

A rule reads only shapes and arguments. It returns None for what it does not understand, and a step's `run` returns
`NotImplemented` for cuts that it cannot serve. Either way the call then runs on gathered tensors.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from lightning_mp._compat.dispatch import in_fake_mode, run_body
from lightning_mp.comm import labels
from lightning_mp.tensor import cut as cuts
from lightning_mp.tensor import joint_sums
from lightning_mp.tensor.containers import map_tensors, tensors_in
from lightning_mp.tensor.fallback import name_of
from lightning_mp.tensor.geometry import keeping_order, nowhere
from lightning_mp.tensor.placement import Copied, Shard
from lightning_mp.tensor.sharded import ShardedTensor, full_tensor, note_edit, to_local, wrap, wrap_sized
from lightning_mp.tensor.shortcuts import Shortcut

Axes = Sequence[int | None]


class Step(Protocol):
    """Most also have `again(result)`, which after `run` gives a shortcut for like calls, or None."""

    def run(self) -> Any: ...


class Reading(NamedTuple):
    """A product, read as a layer. The steps of products give the planner their `readings()`, the likeliest first."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    in_axis: int  # of the weight
    out_axis: int
    x_axes: Axes  # as in `Aligned`
    x_axis: int = -1  # that of the features, counted from the end
    y_axis: int = -1
    groups: int | None = None  # for a convolution
    multiple: int = 1  # of features, which its kernel wants each slice to have


@dataclass(slots=True)
class Call:
    func: Callable
    args: tuple
    kwargs: dict

    def tensors(self) -> list[Tensor]:
        return tensors_in(self.args) + tensors_in(self.kwargs) if self.kwargs else tensors_in(self.args)

    def on(self, tensors: Sequence[Tensor], _: object = None) -> Any:
        """The same call with other tensors."""
        if len(tensors) == 1 and self.args and isinstance(self.args[0], Tensor):
            return self.func(tensors[0], *self.args[1:], **self.kwargs)
        others = iter(tensors)
        args, kwargs = map_tensors(lambda _: next(others), (self.args, self.kwargs))
        return self.func(*args, **kwargs)


RULES: dict[Callable, Callable[..., Step | None]] = {}
HANDLERS: dict[Callable, Callable[..., Any]] = {}  # for calls that the planner need not follow

_NAMESPACES = (torch, Tensor, torch.nn.functional, torch.special, torch.linalg)


def functions(names: str) -> list[Callable]:
    """Every spelling of the named functions: `torch.x`, `Tensor.x`, `F.x`, and so on."""
    places = [(space, name) for name in names.split() for space in ([Tensor] if "__" in name else _NAMESPACES)]
    found = [getattr(*place) for place in places if hasattr(*place)]
    return [f if callable(f) else f.__get__ for f in found if callable(f) or hasattr(f, "__get__")]


def handles(*funcs: Callable) -> Callable[[Callable], Callable]:
    """Register `handler(func, *args, **kwargs)`. It returns `NotImplemented` to leave the call to the fallback."""

    def register(handler: Callable) -> Callable:
        HANDLERS.update(dict.fromkeys(funcs, handler))
        return handler

    return register


def rule(names: str) -> Callable[[Callable], Callable]:
    """Register `describe(call, *args, **kwargs)`. Arguments that do not fit its signature decline the call."""

    def register(describe: Callable) -> Callable:
        RULES.update(dict.fromkeys(functions(names), describe))
        return describe

    return register


def describe(func: Callable, args: tuple, kwargs: dict) -> Step | None:
    found = RULES.get(func)
    if found is None or (kwargs and kwargs.get("out") is not None):
        return None
    try:
        return found(Call(func, args, kwargs), *args, **kwargs)
    except (TypeError, IndexError, ValueError, RuntimeError, AttributeError):  # the function itself will say why
        return None


_NOTHING = torch.empty((), device="cpu")


def probe(shape: Sequence[int]) -> Tensor:
    """A tensor without memory, on which a function can show what it does to a shape."""
    return (torch.empty((), device="cpu") if in_fake_mode() else _NOTHING).expand(tuple(shape))


def kept(ndim: int, *mixed: int) -> list[int | None]:
    """Axes that stay where they are, but for the `mixed` ones."""
    axes: list[int | None] = list(range(-ndim, 0))
    for axis in mixed:
        axes[axis] = None
    return axes


@dataclass(slots=True)
class Aligned:
    """A call that is independent along some axes of its result.

    `axes` gives, for each axis of each operand, the result's axis that it lines up with, counted from the end, or None
    where the call mixes its elements. Without `axes` the operands broadcast.
    """

    call: Call
    operands: Sequence[Tensor]
    axes: Sequence[Axes] | None = None
    compute: Callable[[list[Tensor], Shard], Any] | None = None  # on slices, if not the call itself
    across: Callable[[ShardedTensor], Any] | None = None  # serves a first operand that is cut along a mixed axis
    in_place: bool = False
    is_loss: bool = False
    is_repeatable: bool = False  # `compute` holds no tensor, and would serve any call with the same signature
    _lead: tuple[int, Shard] | None = None  # once it has run on nothing but slices: whose label and cut the result has

    def axes_of(self, index: int) -> Axes:
        return range(-self.operands[index].ndim, 0) if self.axes is None else self.axes[index]

    def run(self) -> Any:
        operands = self.operands
        for index, lead in enumerate(operands[:1] if self.in_place else operands):
            if isinstance(lead, ShardedTensor):
                group, axis, cut = lead.sharding
                target = self.axes_of(index)[axis]
                if target is None and index == 0 and self.across and cut.complete:
                    return self.across(lead)
                if target is not None and (cut.spread if self.axes is None else cut.complete and cut.spread):
                    break
        else:
            return NotImplemented
        if len(operands) == 1:
            parts = [lead.local]
        else:
            sizes = [
                t.shape[a.index(target)] if target in (a := self.axes_of(i)) else 1 for i, t in enumerate(operands)
            ]
            may_be_sparse = not self.in_place and any(t.is_sparse for t in operands)  # the result
            if may_be_sparse or any(size == 0 or cut.size % size for size in sizes):
                return NotImplemented
            parts = [self._part(i, size, target, lead) for i, size in enumerate(sizes)]
        if all(
            part is getattr(t, "local", t) and (part is not t or not t.requires_grad)
            for part, t in zip(parts, operands)
        ):
            self._lead = index, Shard(group, target, cut)
        result = (self.compute or self.call.on)(parts, Shard(group, target, cut))
        if result is parts[index]:
            if self.in_place:
                note_edit(lead)
            return lead
        if self._may_lose_order(lead.sharding) and isinstance(result, Tensor):
            unspread = [part for part, t in zip(parts, operands) if t.ndim >= -target and t.shape[target] == cut.size]
            result = keeping_order(result, unspread, result.ndim + target)
        return map_tensors(lambda out: wrap(out, Shard(group, out.ndim + target, cut), label=lead.label), result)

    def _may_lose_order(self, sharding: Shard) -> bool:
        is_elementwise = self.axes is None and "memory_format" not in self.call.kwargs
        has_one = sharding.cut.counts[sharding.group.rank] == 1
        return is_elementwise and has_one and self.call.func is not Tensor.contiguous

    def again(self, result: Any) -> Shortcut | None:
        tensors, compute, in_place = self.call.tensors(), self.compute, self.in_place
        if (
            self._lead is None
            or not isinstance(result, ShardedTensor)
            or list(map(id, tensors)) != list(map(id, self.operands))
        ):
            return None
        if compute is not None and (not self.is_repeatable or len(set(map(id, tensors))) < len(tensors)):
            return None
        (index, aligned), sharding, sizes, local_shape = self._lead, result.sharding, result.sizes, result.local.shape
        may_lose_order = self._may_lose_order(sharding)

        def shortcut(func: Callable, tensors: list, args: list, kwargs: dict) -> Any:
            lead = tensors[index]
            out = (
                func(*args, **kwargs)
                if compute is None
                else compute([getattr(t, "local", t) for t in tensors], aligned)
            )
            if out is lead.local:
                if in_place:
                    note_edit(lead)
                return lead
            if may_lose_order:
                out = keeping_order(out, [getattr(t, "local", None) for t in tensors], sharding.axis)
            if out.shape != local_shape:  # it depends on values, as that of `x[mask]` does
                return wrap(out, sharding, label=lead.label)
            return wrap_sized(out, sharding, sizes, lead.context, lead.label)

        return shortcut

    def _part(self, index: int, size: int, target: int, lead: ShardedTensor) -> Tensor:
        operand, (group, _, cut) = self.operands[index], lead.sharding
        if operand is lead and self.axes is None:
            return lead.local
        tag = f"an operand of {name_of(self.call.func)}"
        if size == 1:
            return to_local(operand, Copied(group), tag, joint_sums.with_anchor)
        axis, repeats = self.axes_of(index).index(target), cut.size // size
        if repeats > 1 and self.compute is None:  # only grouped attention may have fewer; let torch refuse
            self.call.on([probe(t.shape).to(nowhere()) for t in self.operands])
        coarse = cut if repeats == 1 else cuts.coarsened(cut, repeats)
        if coarse is None:
            operand = full_tensor(operand, tag).repeat_interleave(repeats, axis)
        return to_local(operand, Shard(group, axis, coarse or cut), tag, joint_sums.with_anchor)


@dataclass(slots=True)
class Reshaped:
    tensor: Tensor
    shape: tuple[int, ...]

    def run(self) -> Any:
        x = self.tensor
        if not isinstance(x, ShardedTensor) or not x.sharding.cut.spread or 0 in self.shape:
            return NotImplemented
        group, axis, cut = x.sharding
        found = cuts.reshaped(cut, axis, x.shape, self.shape)
        if found is None:
            return NotImplemented
        sharding = Shard(group, *found)
        return wrap(x.local.reshape(sharding.shape_of(self.shape, group.rank)), sharding, label=x.label)

    def again(self, result: Any) -> Shortcut:
        return _on_the_slice(Tensor.reshape, tuple(result.local.shape), result)


def _on_the_slice(function: Callable, argument: Any, result: ShardedTensor) -> Shortcut:
    sharding, sizes = result.sharding, result.sizes

    def shortcut(func: Callable, tensors: list, args: list, kwargs: dict) -> ShardedTensor:
        x = tensors[0]
        return wrap_sized(function(x.local, argument), sharding, sizes, x.context, x.label)

    return shortcut


@dataclass(slots=True)
class Indexed:
    """`index` has a None for each new axis, and an int or a slice for each old one.

    Unless a compiler's symbols are involved, an int is not negative and a slice has definite bounds.
    """

    tensor: Tensor
    index: list[Any]
    _local_index: tuple = ()

    def run(self) -> Any:
        x = self.tensor
        if not isinstance(x, ShardedTensor):
            return NotImplemented
        group, axis, cut = x.sharding
        index = list(self.index)
        place = [i for i, item in enumerate(index) if item is not None][axis]
        span = index[place]
        span = slice(*span.indices(cut.size)) if isinstance(span, slice) else slice(0, 0)
        if span.step != 1 or span.stop <= span.start:
            return NotImplemented
        if span.stop - span.start < cut.size:
            index[place] = slice(cut.position(span.start, group.rank), cut.position(span.stop, group.rank))
            cut = cuts.between(cut, span.start, span.stop)
        axis = sum(item is None or isinstance(item, slice) for item in index[:place])
        self._local_index = tuple(index)
        return wrap(x.local[self._local_index], Shard(group, axis, cut), label=x.label)

    def again(self, result: Any) -> Shortcut:
        return _on_the_slice(operator.getitem, self._local_index, result)


@dataclass(slots=True)
class Split:
    tensor: Tensor
    axis: int
    sizes: list[int]
    is_fixed: bool  # no tensor's values have decided the sizes

    def run(self) -> Any:
        x = self.tensor
        if not isinstance(x, ShardedTensor):
            return NotImplemented
        group, axis, cut = x.sharding
        if axis != self.axis:
            return tuple(wrap(piece, x.sharding, label=x.label) for piece in x.local.split(self.sizes, self.axis))
        pieces, start = [], 0
        for size in self.sizes:
            pieces.append(cuts.between(cut, start, start + size))
            start += size
        parts = x.local.split([piece.counts[group.rank] for piece in pieces], axis)
        return tuple(wrap(local, Shard(group, axis, piece), label=x.label) for local, piece in zip(parts, pieces))

    def again(self, result: Any) -> Shortcut | None:
        if not self.is_fixed:
            return None
        axis, lengths = self.axis, [piece.local.shape[self.axis] for piece in result]
        pieces = [(piece.sharding, piece.sizes) for piece in result]

        def shortcut(func: Callable, tensors: list, args: list, kwargs: dict) -> tuple:
            x = tensors[0]
            parts = x.local.split_with_sizes(lengths, axis)
            return tuple([wrap_sized(local, *piece, x.context, x.label) for local, piece in zip(parts, pieces)])

        return shortcut


@dataclass(slots=True)
class Joined:
    """`torch.cat`; `elsewhere` serves tensors that are cut along another axis than the joined one."""

    elsewhere: Aligned
    axis: int

    def run(self) -> Any:
        tensors: Any = self.elsewhere.operands
        if not all(isinstance(t, ShardedTensor) and t.sharding.axis == self.axis for t in tensors):
            return self.elsewhere.run()
        if len({t.sharding.group for t in tensors}) > 1:
            return NotImplemented
        sharding = tensors[0].sharding._replace(cut=cuts.joined(*(t.sharding.cut for t in tensors)))
        order = labels.combined([t.label for t in tensors])  # ranks must join the same, in the same order
        return wrap(torch.cat([t.local for t in tensors], self.axis), sharding, label=f"joined tensors ({order})")

    def again(self, result: Any) -> Shortcut | None:
        return self.elsewhere.again(result)


@dataclass(slots=True)
class Composite:
    """A call written in terms of others, which have rules."""

    run: Callable[[], Any]
    verbatim: bool = False  # it is the function's own body


def by_its_body(call: Call, *args: Any, **kwargs: Any) -> Composite:
    """The rule for a function that torch writes in Python."""
    return Composite(lambda: run_body(call.func, args, kwargs), verbatim=True)
