"""The table of rules, and the descriptions that they return.

A rule looks at a call's shapes and arguments, and describes the call, or returns None if it does not understand it.
The planner reads that description, and eager and compiled code run it. This is all that softmax needs:

    @rule("softmax")
    def _softmax(call: Call, input: Tensor, dim: int) -> Aligned:
        return Aligned(call, [input], [kept(input.ndim, dim)])

It says that the call mixes the elements along `dim`, and treats each index of the other axes on its own. So if `input`
is sharded along another axis, the description lowers to a `LocalCall`, which runs softmax on the local shard and is
cached. If it is sharded along `dim`, the call runs on the all-gathered tensor, as it does without a rule.

Put a new rule in a module of `rules/`, and a call of it in `tests/tensor/test_rules.py`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from lightning_mp._compat.dispatch import in_fake_mode, run_body
from lightning_mp.comm import labels
from lightning_mp.tensor import cut as cuts
from lightning_mp.tensor import joint_sums
from lightning_mp.tensor.fallback import name_of
from lightning_mp.tensor.geometry import nowhere
from lightning_mp.tensor.local_call import Call, LocalCall, Output
from lightning_mp.tensor.placement import Copied, Shard
from lightning_mp.tensor.sharded import ShardedTensor, full_tensor, wrap

Axes = Sequence[int | None]
Repeats = dict[int, tuple[int, int]]  # by operand: how often to repeat each index, and of which axis


class Description(Protocol):
    """What a rule says about a call."""

    def run(self) -> Any:
        """Returns the call's result, or `NotImplemented` if the operands are sharded in a way that it cannot serve."""


RULES: dict[Callable, Callable[..., Description | None]] = {}
HANDLERS: dict[Callable, Callable[..., Any]] = {}  # for calls that the planner need not follow

_NAMESPACES = (torch, Tensor, torch.nn.functional, torch.special, torch.linalg)


def functions(names: str) -> list[Callable]:
    """Returns every spelling of the named functions: `torch.x`, `Tensor.x`, `F.x`, and so on."""
    spellings = [(space, name) for name in names.split() for space in ([Tensor] if "__" in name else _NAMESPACES)]
    found = [getattr(*spelling) for spelling in spellings if hasattr(*spelling)]
    return [f if callable(f) else f.__get__ for f in found if callable(f) or hasattr(f, "__get__")]


def rule(*funcs: str | Callable) -> Callable[[Callable], Callable]:
    """Registers `describe(call, *args, **kwargs)`. Arguments that do not fit its signature decline the call.

    Each of `funcs` is a function, or a string of names for `functions`.
    """
    return partial(register, RULES, funcs)


def handles(*funcs: str | Callable) -> Callable[[Callable], Callable]:
    """Registers `handler(func, *args, **kwargs)`, which returns the result, or `NotImplemented` for the fallback."""
    return partial(register, HANDLERS, funcs)


def register(table: dict[Callable, Callable], funcs: Sequence[str | Callable], entry: Callable) -> Callable:
    for func in funcs:
        table.update(dict.fromkeys(functions(func) if isinstance(func, str) else [func], entry))
    return entry


def describe(func: Callable, args: tuple, kwargs: dict) -> Description | None:
    return by_table(RULES, Call(func, args, kwargs))


def by_table(rules: dict[Callable, Callable[..., Description | None]], call: Call) -> Description | None:
    found = rules.get(call.func)
    if found is None or (call.kwargs and call.kwargs.get("out") is not None):
        return None
    try:
        return found(call, *call.args, **call.kwargs)
    except (TypeError, IndexError, ValueError, RuntimeError, AttributeError):  # The function itself will say why.
        return None


_NOTHING = torch.empty((), device="cpu")


def probe(shape: Sequence[int]) -> Tensor:
    """Returns a tensor without memory, on which a function can show what it does to a shape."""
    return (torch.empty((), device="cpu") if in_fake_mode() else _NOTHING).expand(tuple(shape))


def kept(ndim: int, *mixed: int) -> list[int | None]:
    """Returns the `Aligned.axes` of an operand whose axes stay where they are, except for the `mixed` ones."""
    axes: list[int | None] = list(range(-ndim, 0))
    for axis in mixed:
        axes[axis] = None
    return axes


class Reading(NamedTuple):
    """One way to read a product as a layer. A product gives the planner its `readings()`, the likeliest first."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    in_axis: int  # the weight's axis of input features
    out_axis: int
    x_axes: Axes  # as in `Aligned.axes`
    x_axis: int = -1  # the input's axis of features, counted from the end
    y_axis: int = -1
    groups: int | None = None  # for a convolution
    multiple: int = 1  # The kernel wants each shard to have a multiple of this many features.


@dataclass(slots=True)
class Composite:
    """A call that is written in terms of other calls. It is never cached, but they may be."""

    run: Callable[[], Any]
    verbatim: bool = False  # whether `run` is the function's own body


def by_its_body(call: Call, *args: Any, **kwargs: Any) -> Composite:
    """Describes a function that torch writes in Python."""
    return Composite(lambda: run_body(call.func, args, kwargs), verbatim=True)


Lowered = LocalCall | Composite | None


@dataclass(slots=True)
class Lowerable:
    """A description that becomes a `LocalCall` once its operands' placements are known."""

    call: Call

    def lower(self) -> Lowered:
        """Returns how to run the call, or None if it cannot run on these shards. It computes and sends nothing.

        The operands of a `LocalCall` are `call.tensors()`.
        """
        raise NotImplementedError

    def execute(self, lowered: Lowered) -> Any:
        if isinstance(lowered, LocalCall):
            return lowered.run(self.call, self.call.tensors())
        return NotImplemented if lowered is None else lowered.run()

    def run(self) -> Any:
        return self.execute(self.lower())

    def with_operands(self, local_call: LocalCall, operands: Sequence[Tensor]) -> Lowered:
        """Lowers to a `LocalCall` whose operands may be other tensors than the call's, or be in another order."""
        if list(map(id, operands)) == list(map(id, self.call.tensors())):
            return local_call
        return Composite(partial(local_call.run, self.call, operands))


@dataclass(slots=True)
class Aligned(Lowerable):
    """A call that is independent along some axes of its result.

    `axes` gives, for each axis of each operand, the result's axis that it lines up with, counted from the end, or None
    where the call mixes its elements. Without `axes` the operands broadcast.
    """

    operands: Sequence[Tensor]
    axes: Sequence[Axes] | None = None
    # It replaces the call itself, and takes the local shards and the result's placement.
    compute: Callable[[list[Tensor], Shard], Any] | None = None
    across: Callable[[ShardedTensor], Any] | None = None  # serves a first operand that is sharded along a mixed axis
    keeps_shards: bool = False  # whether the result of `across` is sharded as that operand is, as a norm's is
    in_place: bool = False
    is_loss: bool = False
    is_repeatable: bool = False  # whether `compute` holds no tensor, and serves every call with the same signature

    def axes_of(self, index: int) -> Axes:
        return range(-self.operands[index].ndim, 0) if self.axes is None else self.axes[index]

    def lower(self) -> Lowered:
        """The first operand that is sharded along an axis of the result decides the others' placements."""
        for index, lead in enumerate(self.operands[:1] if self.in_place else self.operands):
            if isinstance(lead, ShardedTensor):
                group, axis, cut = lead.sharding
                target = self.axes_of(index)[axis]
                if target is None and index == 0 and self.across and cut.complete:
                    return Composite(partial(self.across, lead))
                if target is not None and cut.spread and (self.axes is None or cut.complete):
                    found = self.local_call(Shard(group, target, cut), index)
                    return found and self.lower_to(*found)
        return None

    def local_call(self, output: Shard, lead: int) -> tuple[LocalCall, Repeats] | None:
        """Returns the record for a result with this placement, and the operands that must first be repeated."""
        (group, target, cut), operands, compute = output, self.operands, self.compute
        if not self.in_place and any(operand.is_sparse for operand in operands):  # The result may be sparse too.
            return None
        inputs: list[Shard | Copied] = []
        repeats: Repeats = {}
        for index, operand in enumerate(operands):
            axes = self.axes_of(index)
            if target not in axes or (size := operand.shape[axis := axes.index(target)]) == 1:
                inputs.append(Copied(group))
                continue
            if size == 0 or cut.size % size:
                return None
            # In grouped-query attention, each head of the keys serves several heads of the result.
            factor = cut.size // size
            if factor > 1 and compute is None:  # Any other call is invalid, and torch says why.
                self.call.on([probe(each.shape).to(nowhere()) for each in operands])
            coarse = cut if factor == 1 else cuts.coarsened(cut, factor)
            if coarse is None:
                repeats[index] = factor, axis
            inputs.append(Shard(group, axis, coarse or cut))

        is_elementwise = self.axes is None and "memory_format" not in self.call.kwargs
        local_call = LocalCall(
            inputs,
            None if compute is None else lambda shards, _: compute(shards, output),
            Output(output, may_vary=Copied in map(type, inputs)),
            lead,
            self.in_place,
            is_repeatable=compute is None or self.is_repeatable,
            restores_strides=is_elementwise and cut.counts[group.rank] == 1 and self.call.func is not Tensor.contiguous,
            tag=f"an operand of {name_of(self.call.func)}",
            from_replicated=joint_sums.in_bucket,
        )
        return local_call, repeats

    def lower_to(self, local_call: LocalCall, repeats: Repeats) -> Lowered:
        if repeats:
            return Composite(partial(self._run_repeated, local_call, repeats))
        return self.with_operands(local_call, self.operands)

    def _run_repeated(self, local_call: LocalCall, repeats: Repeats) -> Any:
        """Repeats the heads that several ranks need, so that they can be sharded as the result's are."""
        operands = list(self.operands)
        for index, (factor, axis) in repeats.items():
            operands[index] = full_tensor(operands[index], local_call.tag).repeat_interleave(factor, axis)
        return local_call.run(self.call, operands)


@dataclass(slots=True)
class Reshaped(Lowerable):
    tensor: Tensor
    shape: tuple[int, ...]

    def lower(self) -> Lowered:
        x = self.tensor
        if not isinstance(x, ShardedTensor) or not x.sharding.cut.spread or 0 in self.shape:
            return None
        group, axis, cut = x.sharding
        found = cuts.reshaped(cut, axis, x.shape, self.shape)
        if found is None:
            return None
        output = Shard(group, *found)
        local_shape = tuple(output.shape_of(self.shape, group.rank))
        return LocalCall([x.sharding], lambda shards, _: shards[0].reshape(local_shape), Output(output))


@dataclass(slots=True)
class Indexed(Lowerable):
    """`index` has a None for each new axis, and an int or a slice for each old one.

    Unless a compiler's symbols are involved, an int is not negative and a slice has definite bounds.
    """

    tensor: Tensor
    index: list[Any]

    def lower(self) -> Lowered:
        x = self.tensor
        if not isinstance(x, ShardedTensor):
            return None
        group, axis, cut = x.sharding
        index = list(self.index)
        position = [i for i, item in enumerate(index) if item is not None][axis]
        span = index[position]
        span = slice(*span.indices(cut.size)) if isinstance(span, slice) else slice(0, 0)
        if span.step != 1 or span.stop <= span.start:
            return None
        if span.stop - span.start < cut.size:
            index[position] = slice(cut.position(span.start, group.rank), cut.position(span.stop, group.rank))
            cut = cuts.between(cut, span.start, span.stop)
        axis = sum(item is None or isinstance(item, slice) for item in index[:position])
        local_index = tuple(index)
        return LocalCall([x.sharding], lambda shards, _: shards[0][local_index], Output(Shard(group, axis, cut)))


@dataclass(slots=True)
class Split(Lowerable):
    tensor: Tensor
    axis: int
    sizes: list[int]

    def lower(self) -> Lowered:
        x, axis, sizes = self.tensor, self.axis, self.sizes
        if not isinstance(x, ShardedTensor):
            return None
        group, sharded_axis, cut = x.sharding
        pieces = [cut] * len(sizes)
        if axis == sharded_axis:
            pieces = [cuts.between(cut, stop - size, stop) for size, stop in zip(sizes, accumulate(sizes))]
            sizes = [piece.counts[group.rank] for piece in pieces]
        outputs = [Output(Shard(group, sharded_axis, piece)) for piece in pieces]
        return LocalCall([x.sharding], lambda shards, _: shards[0].split_with_sizes(sizes, axis), outputs)


@dataclass(slots=True)
class Joined(Lowerable):
    """`torch.cat`. `elsewhere` describes it for tensors that are sharded along another axis than the joined one."""

    elsewhere: Aligned
    axis: int

    def lower(self) -> Lowered:
        tensors: Any = self.elsewhere.operands
        if not all(isinstance(t, ShardedTensor) and t.sharding.axis == self.axis for t in tensors):
            return self.elsewhere.lower()
        if len({t.sharding.group for t in tensors}) > 1:
            return None
        output = tensors[0].sharding._replace(cut=cuts.joined(*(t.sharding.cut for t in tensors)))
        return self.with_operands(LocalCall([t.sharding for t in tensors], partial(_join, output), None), tensors)


def _join(output: Shard, shards: list[Tensor], operands: Sequence[ShardedTensor]) -> ShardedTensor:
    order = labels.combined([each.label for each in operands])  # All ranks must join the same tensors in one order.
    return wrap(torch.cat(shards, output.axis), output, label=f"joined tensors ({order})")
