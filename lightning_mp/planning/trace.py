"""Watches a module run, and writes down what happens to the outputs of its dense layers."""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import accumulate, count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_mp._compat.recomputation import unrecorded
from lightning_mp.planning.discovery import Layer, can_shard, find_layers, layer_name, overlapping
from lightning_mp.tensor import bypasses, custom_functions
from lightning_mp.tensor.containers import tensors_in
from lightning_mp.tensor.fallback import name_of
from lightning_mp.tensor.rules.dense import Dense, Lookup
from lightning_mp.tensor.sharded import Proxy
from lightning_mp.tensor.sketch import Sketch, sketch
from lightning_mp.tensor.steps import HANDLERS, Aligned, Composite, Indexed, Joined, Reshaped, Split, describe

_MOST_EVENTS = 50_000  # a step that generates text repeats itself long before
_USUAL_ROWS = 128
_READS = ("__setitem__", "item", "tolist", "numpy")  # they need the values, and return no tensor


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


@dataclass
class Trace:
    """Plain data. Each event is the name of a method of `Flow`, and its arguments."""

    layers: list[Layer]
    parameters: int
    events: list[tuple] = field(default_factory=list)
    uses: list[Use] = field(default_factory=list)
    other_uses: dict[str, str] = field(default_factory=dict)  # weight -> a function, other than a layer's, that read it
    lookups: Counter[str] = field(default_factory=Counter)  # table -> elements that were read from it
    given_whole: list[tuple[str, str]] = field(default_factory=list)  # a custom Function, and a parameter that it got
    watched: bool = False

    @classmethod
    def of(cls, root: nn.Module) -> "Trace":
        return cls(find_layers(root), sum(p.numel() for p in root.parameters() if not nn.parameter.is_lazy(p)))

    def add(self, use: Use) -> None:
        self.uses.append(use)
        self.events.append(("dense", use))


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
        for name, child in module.named_children() if isinstance(module, nn.Sequential) else ():
            layer = dense.get(f"{path}.{name}".lstrip("."))
            if layer is not None:
                x = value if layer.shape[layer.in_axis] == width else next(numbers)
                value, width = next(numbers), layer.shape[layer.out_axis]
                trace.add(plain_use(layer, x, value, layer.weight != first))
            elif next(child.parameters(), None) is not None:
                width = None
    return trace


class _View(NamedTuple):
    """A parameter, or a view or an elementwise function of it."""

    parameter: str
    sides: tuple[Side | None, ...]


class _Seen:
    """Facts about tensors, which it does not keep alive."""

    def __init__(self) -> None:
        self._facts: dict[int, tuple[weakref.ref, Any]] = {}

    def __getitem__(self, tensor: Tensor) -> Any:
        ref, fact = self._facts.get(id(tensor), (None, None))
        return fact if ref is not None and ref() is tensor else None

    def __setitem__(self, tensor: Tensor, fact: Any) -> None:
        self._facts[id(tensor)] = (weakref.ref(tensor), fact)


class Tracer(TorchFunctionMode):
    """Changes no result. With `compares` it sketches the whole tensors that meet sharded ones."""

    def __init__(self, root: nn.Module, compares: bool = False) -> None:
        super().__init__()
        self.trace, self.sketches, self._compares = Trace.of(root), list[Sketch](), compares
        self.trace.watched = True
        self._values, self._views, self._numbers = _Seen(), _Seen(), count()
        aliased = overlapping(root)
        self._shapes = {}
        for name, parameter in root.named_parameters():
            if can_shard(parameter) and id(parameter) not in aliased:
                self._shapes[name] = tuple(parameter.shape)
                self._views[parameter] = _View(name, tuple(Side(d, range(n)) for d, n in enumerate(parameter.shape)))
        self._layers = {(layer.weight, layer.out_axis) for layer in self.trace.layers if not layer.is_table}
        self._confirmed: set[str] = set()
        self._in_rule = False
        self._weights = {layer.weight for layer in self.trace.layers}
        self._dense: dict[str, int] = {}  # weight -> the place of its first dense layer in the trace
        for index, layer in enumerate(self.trace.layers):
            if not layer.is_table:
                self._dense.setdefault(layer.weight, index)

    @contextmanager
    def tracing(self) -> Iterator[None]:
        bypasses.install()
        custom_functions.tracers.append(self._custom_function)
        try:
            with torch.compiler.set_stance("force_eager"), self:
                yield
        finally:
            custom_functions.tracers.pop()

    def _custom_function(self, name: str, apply: Callable, args: tuple, kwargs: dict) -> Any:
        """It gets whole tensors, so inside it they are nobody's output."""
        if self._in_rule:  # torch's own, inside a call that is followed as a whole
            return apply(*args, **kwargs)
        tensors = tensors_in((args, kwargs))
        if len(self.trace.given_whole) < _MOST_EVENTS:
            self.trace.given_whole += [(name, self._views[t].parameter) for t in tensors if self._views[t] is not None]
        known = [(t, self._values[t]) for t in tensors if self._values[t] is not None]
        if known:
            self.trace.events.append(("custom", name, [(value, t.numel()) for t, value in known]))
        for tensor, _ in known:
            self._values[tensor] = None
        result = apply(*args, **kwargs)
        for tensor, value in known:
            self._values[tensor] = value
        return result

    def __torch_function__(self, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func in HANDLERS or len(self.trace.events) > _MOST_EVENTS:
            return func(*args, **kwargs)
        tensors = tensors_in((args, kwargs))
        known = any(self._values[t] is not None or self._views[t] is not None for t in tensors)
        usual = known and not torch._C._are_functorch_transforms_active() and not any(t.is_nested for t in tensors)
        with unrecorded():
            step = describe(func, args, kwargs) if usual else None
        if isinstance(step, Composite) and step.verbatim:
            with self:
                return step.run()
        if self._compares and step is not None:
            self._sketch_operands(name_of(func), step, tensors)
        self._in_rule = step is not None
        try:
            result = func(*args, **kwargs)
        finally:
            self._in_rule = False
        results = tensors_in(result)
        if isinstance(step, Composite):  # run for real, it would save other tensors than a recomputation does
            with self, torch.no_grad(), unrecorded():
                twins = tensors_in(step.run())
            for real, twin in zip(results, twins):
                self._values[real], self._views[real] = self._values[twin], self._views[twin]
        elif known and (results or name_of(func) in _READS):
            self._record(name_of(func), step, tensors, results)
        return result

    def _sketch_operands(self, name: str, step: Any, tensors: list[Tensor]) -> None:
        user = next((t.label for t in tensors if isinstance(t, Proxy)), None)
        if user is not None and isinstance(step, (Dense, Lookup, Aligned)):
            unread = name == "baddbmm" or getattr(step, "in_place", False)  # the first operand may be `torch.empty`
            for tensor in tensors[unread:]:
                self.compare(user, tensor)

    def compare(self, user: str, tensor: Tensor) -> None:
        if self._compares and type(tensor) is Tensor and tensor.layout == torch.strided and tensor.numel():
            with unrecorded(), torch._C.DisableTorchFunction():
                self.sketches.append(sketch(user, tensor))

    def _record(self, name: str, step: Any, tensors: list[Tensor], results: list[Tensor]) -> None:
        if isinstance(step, Lookup) and self._views[step.table] is not None:
            self.trace.lookups[self._views[step.table].parameter] += results[0].numel()
            return
        if isinstance(step, Dense):
            if self._record_use(step, results[0]):
                return
            step = step.aligned()
        self._follow_weights(name, step, tensors, results)
        values = [self._values[t] for t in tensors]
        if all(value is None for value in values):
            return
        event: tuple = ("opaque", name, [(value, t.numel()) for value, t in zip(values, tensors) if value is not None])
        if isinstance(step, (Aligned, Joined)):
            aligned = step if isinstance(step, Aligned) else step.elsewhere
            operands = [(self._values[t], tuple(t.shape), aligned.axes_of(i)) for i, t in enumerate(aligned.operands)]
            if isinstance(step, Joined):
                event = ("joined", name, operands, step.axis)
            elif not step.in_place or operands[0][0] is not None:
                event = ("aligned", name, operands, "loss" if step.is_loss else "sum" if step.across else None)
        elif isinstance(step, Reshaped):
            event = ("reshaped", name, values[0], tuple(step.tensor.shape), tuple(step.shape))
        elif isinstance(step, (Indexed, Split)):
            event = ("indexed", name, values[0], _indices(step))
        self.trace.events.append((*event, [(self._number(t), tuple(t.shape)) for t in results]))

    def _number(self, tensor: Tensor) -> int:
        self._values[tensor] = number = next(self._numbers)
        return number

    def _record_use(self, step: Dense, result: Tensor) -> bool:
        view = self._views[step.weight]
        if view is None or None in view.sides:
            return False
        weight, inputs, outputs = view.parameter, view.sides[1 - step.out_axis], view.sides[step.out_axis]
        if weight not in self._confirmed:
            self._confirm(weight, inputs.axis, outputs.axis, None if step.bias is None else self._views[step.bias])
        x = self._values[step.x]
        x = self._number(step.x) if x is None else x
        needs_grad = step.x.requires_grad or not torch.is_grad_enabled()
        self.trace.add(Use(weight, inputs, outputs, x, tuple(step.x.shape), self._number(result), needs_grad))
        return True

    def _confirm(self, weight: str, in_axis: int, out_axis: int, bias: _View | None) -> None:
        """The first use shows a matrix that the structure did not, or which way round a square one is."""
        self._confirmed.add(weight)
        if (weight, out_axis) in self._layers:
            return
        shape, layers, name = self._shapes[weight], self.trace.layers, layer_name(weight)
        fits = bias is not None and self._shapes[bias.parameter] == (shape[out_axis],)
        found: Any = {"bias": bias.parameter if bias and fits else None, "in_axis": in_axis, "out_axis": out_axis}
        if weight in self._dense:
            layers[self._dense[weight]] = replace(layers[self._dense[weight]], **found)
        elif weight not in self._weights:
            layers.append(Layer(name, weight, shape=shape, aliases=(name,), **found))

    def _follow_weights(self, name: str, step: Any, tensors: list[Tensor], results: list[Tensor]) -> None:
        weights = [t for t in tensors if self._views[t] is not None]
        if not weights:
            return
        source = max(weights, key=lambda t: t.numel())
        parameter, sides = self._views[source]
        self.trace.other_uses[parameter] = name
        if any(self._values[t] is not None for t in tensors):
            return
        if isinstance(step, Aligned) and len(results) == 1 and results[0].numel() == source.numel():
            axes = next((step.axes_of(i) for i, t in enumerate(step.operands) if t is source), ())
            moved = dict(zip(axes, sides))
            self._views[results[0]] = _View(parameter, tuple(moved.get(d) for d in range(-results[0].ndim, 0)))
        elif isinstance(step, (Indexed, Split)):
            for result, index in zip(results, _indices(step)):
                if None not in index:
                    kept = [(side, item) for side, item in zip(sides, index) if isinstance(item, slice)]
                    self._views[result] = _View(parameter, tuple(s and Side(s.axis, s.span[i]) for s, i in kept))


def _indices(step: Indexed | Split) -> list[list[Any]]:
    """For each result, the index that takes it from the tensor."""
    if isinstance(step, Indexed):
        return [step.index]
    edges, axes = list(accumulate(step.sizes, initial=0)), range(step.tensor.ndim)
    return [[slice(a, b) if d == step.axis else slice(None) for d in axes] for a, b in zip(edges, edges[1:])]
