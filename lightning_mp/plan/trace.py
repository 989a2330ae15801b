"""A trace records what one step did with a module's weights and with the outputs of its layers. It is plain data."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

from torch import nn

from lightning_mp.layerwise.feed_forward import find_blocks
from lightning_mp.params import four_bit
from lightning_mp.plan.discovery import Layer, can_shard, find_layers, unshardable_tensors

Shape = tuple[int, ...]

_USUAL_ROWS = 128  # The batch size that is assumed for a layer that no step has shown.


class Side(NamedTuple):
    """Some indices of one axis of a weight."""

    axis: int
    span: range
    stacked: int = 1  # The axis concatenates so many matrices, and `span` applies within each of them.


class Value(NamedTuple):
    """A tensor of the step. It has a number only if it is a layer's input or derives from a layer's output."""

    number: int | None
    shape: Shape
    axes: Sequence[int | None] = ()  # For an operand, the result's axis that each axis maps to, as in `steps.Aligned`.


class Use(NamedTuple):
    """One product of the input `x` with a weight, which gives `y`. The last three fields are as in `steps.Reading`."""

    weight: str
    inputs: Side
    outputs: Side
    x: Value
    y: Value
    needs_grad: bool
    x_axis: int = -1
    y_axis: int = -1
    multiple: int = 1


class LookupCall(NamedTuple):
    """A lookup in an embedding table."""

    table: str
    result: Value


@dataclass
class Call:
    """Any other call on the output of a layer. Each subclass but the last records the rule of the same name."""

    name: str
    operands: list[Value]
    results: list[Value]


@dataclass
class AlignedCall(Call):
    reduces_shards: bool = False  # The call needs no all-gather, even if it mixes the features.
    is_loss: bool = False
    keeps_shards: bool = False  # Its result then stays sharded, as a norm's does.


@dataclass
class JoinedCall(Call):
    axis: int


class ReshapedCall(Call):
    pass


@dataclass
class IndexedCall(Call):
    indices: list[list[Any]]  # The index that gives each result.


@dataclass
class ByGroupsCall(Call):
    axis: int
    groups: int


@dataclass
class OpaqueCall(Call):
    """A call that needs full tensors."""

    why: str


Event = Use | LookupCall | Call
NO_RULE = "no rule covers this call"
CUSTOM_FUNCTION = "a custom autograd.Function takes full tensors"


@dataclass
class Trace:
    layers: list[Layer]
    shapes: dict[str, Shape]  # The shapes of all parameters, whether or not they belong to a layer.
    obstacles: dict[str, str]  # Why some parameters cannot be sharded.
    blocks: dict[str, int]  # The number of the feed-forward block of each parameter that is in one.
    is_guess: bool = True  # The events come from the module's structure, and not from a step.
    events: list[Event] = field(default_factory=list)
    # For a weight, a function that read it other than as a layer.
    other_uses: dict[str, str] = field(default_factory=dict)
    lookups: Counter[str] = field(default_factory=Counter)  # The number of elements that were read from each table.
    foreign: dict[str, str] = field(default_factory=dict)  # For a weight, a Tensor subclass that handled a call on it.
    # Weight axes that a call mixes before the weight is used.
    merged: set[tuple[str, int]] = field(default_factory=set)
    # Each entry is the name of a custom autograd Function and that of a parameter that it received.
    custom_function_weights: list[tuple[str, str]] = field(default_factory=list)
    plain_functions: set[str] = field(default_factory=set)  # Those that are written in torch's own operations.

    @classmethod
    def of(cls, root: nn.Module) -> "Trace":
        """Returns a trace with the layers of `root` and no events."""
        unshardable = unshardable_tensors(root)
        named = {name: p for name, p in root.named_parameters() if not nn.parameter.is_lazy(p)}
        obstacles = {name: f"it is a {type(p).__name__}" for name, p in named.items() if not can_shard(p)}
        obstacles |= {name: unshardable[id(p)] for name, p in named.items() if id(p) in unshardable}
        shapes = {name: four_bit.shape_of(p) for name, p in named.items()}
        return cls(find_layers(root, unshardable), shapes, obstacles, find_blocks(root))

    @cached_property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @cached_property
    def shardable(self) -> dict[str, Shape]:
        return {name: shape for name, shape in self.shapes.items() if name not in self.obstacles}

    @property
    def uses(self) -> list[Use]:
        return [event for event in self.events if isinstance(event, Use)]


def plain_use(layer: Layer, x: int, y: int, needs_grad: bool = True) -> Use:
    """Returns a use of the layer on a batch of the usual size. `x` and `y` number its input and output."""
    inputs, outputs = (Side(axis, range(layer.shape[axis])) for axis in (layer.in_axis, layer.out_axis))
    x_shape, y_shape = ((_USUAL_ROWS, len(side.span)) for side in (inputs, outputs))
    return Use(layer.weight, inputs, outputs, Value(x, x_shape, (-2, None)), Value(y, y_shape), needs_grad)


def guess(root: nn.Module) -> Trace:
    """Returns a trace for the time before the first batch, without running anything.

    It assumes that the layers of a Sequential feed one another, unless another module with weights is between them.
    """
    trace, numbers = Trace.of(root), count()
    dense = {layer.name: layer for layer in trace.layers if not (layer.is_table or layer.obstacle or layer.shape[2:])}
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
                trace.events.append(plain_use(layer, x, value, layer.weight != first))
            elif next(child.parameters(), None) is not None:
                width = None
    return trace
