"""A trace: what happened to the outputs of a module's dense layers in one step. It is plain data."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

from torch import nn

from lightning_mp.parallel.feed_forward import find_blocks
from lightning_mp.planning.discovery import Layer, can_shard, find_layers, must_stay_whole

_USUAL_ROWS = 128


class Side(NamedTuple):
    """Some indices of one axis of a weight."""

    axis: int
    span: range


class Use(NamedTuple):
    """One product with a weight. `x` and `y` number the input and the output."""

    weight: str
    inputs: Side
    outputs: Side
    x: int
    x_shape: tuple[int, ...]
    y: int
    needs_grad: bool

    @property
    def rows(self) -> int:
        return math.prod(self.x_shape[:-1])


Shape = tuple[int, ...]


class Value(NamedTuple):
    """A tensor of the step. One that does not derive from a layer's output has no number."""

    number: int | None
    shape: Shape


class Operand(NamedTuple):
    number: int | None
    shape: Shape
    axes: Sequence[int | None]  # as in `steps.Aligned`


# Each of these four is a call that the step of the same name describes (see `tensor/steps.py`).
class AlignedCall(NamedTuple):
    name: str
    operands: list[Operand]
    results: list[Value]
    reduces_slices: bool = False  # it needs no gather, even if it mixes the features
    is_loss: bool = False


class JoinedCall(NamedTuple):
    name: str
    operands: list[Operand]
    results: list[Value]
    axis: int


class ReshapedCall(NamedTuple):
    name: str
    operand: Value
    result: Value


class IndexedCall(NamedTuple):
    name: str
    operand: Value
    results: list[Value]
    indices: list[list[Any]]  # for each result


class OpaqueCall(NamedTuple):
    """A call that takes its operands whole."""

    name: str
    operands: list[Value]
    why: str


Event = Use | AlignedCall | JoinedCall | ReshapedCall | IndexedCall | OpaqueCall
NO_RULE = "no rule covers this call"
CUSTOM_FUNCTION = "a custom autograd.Function takes whole tensors"


@dataclass
class Trace:
    layers: list[Layer]
    parameters: int
    shardable: dict[str, Shape]  # every parameter that could be sharded, be it a known layer's or not
    blocks: dict[str, int]  # of the parameters that are in a feed-forward block: its number
    is_guess: bool = True
    events: list[Event] = field(default_factory=list)
    uses: list[Use] = field(default_factory=list)
    other_uses: dict[str, str] = field(default_factory=dict)  # weight -> a function, other than a layer's, that read it
    lookups: Counter[str] = field(default_factory=Counter)  # table -> elements that were read from it
    given_whole: list[tuple[str, str]] = field(default_factory=list)  # a custom Function, and a parameter that it got

    @classmethod
    def of(cls, root: nn.Module) -> "Trace":
        """An empty one."""
        pinned = must_stay_whole(root)
        shardable = {
            name: tuple(p.shape) for name, p in root.named_parameters() if can_shard(p) and id(p) not in pinned
        }
        parameters = sum(p.numel() for p in root.parameters() if not nn.parameter.is_lazy(p))
        return cls(find_layers(root, pinned), parameters, shardable, find_blocks(root))

    def add(self, use: Use) -> None:
        self.uses.append(use)
        self.events.append(use)


def plain_use(layer: Layer, x: int, y: int, needs_grad: bool = True) -> Use:
    inputs, outputs = (Side(axis, range(layer.shape[axis])) for axis in (layer.in_axis, layer.out_axis))
    return Use(layer.weight, inputs, outputs, x, (_USUAL_ROWS, len(inputs.span)), y, needs_grad)


def guess(root: nn.Module) -> Trace:
    """Before any step: the layers of a Sequential feed one another, unless something with weights is in between."""
    trace, numbers = Trace.of(root), count()
    dense = {layer.name: layer for layer in trace.layers if not layer.is_table and not layer.obstacle}
    first = next((name for name, _ in root.named_parameters()), None)
    for path, module in root.named_modules():
        value, width = next(numbers), None
        if not isinstance(module, nn.Sequential):
            continue
        for name, child in module.named_children():
            layer = dense.get(f"{path}.{name}".lstrip("."))
            if layer is not None:
                x = value if layer.shape[layer.in_axis] == width else next(numbers)
                value, width = next(numbers), layer.shape[layer.out_axis]
                trace.add(plain_use(layer, x, value, layer.weight != first))
            elif next(child.parameters(), None) is not None:
                width = None
    return trace
