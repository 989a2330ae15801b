"""Watches a module run, and writes down what happens to the outputs of its dense layers."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate, count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_mp._compat.dispatch import in_transform, without_torch_function
from lightning_mp._compat.recomputation import unrecorded
from lightning_mp._compat.tensors import in_batched_call
from lightning_mp.planning.discovery import Layer, layer_name
from lightning_mp.planning.trace import (
    CUSTOM_FUNCTION,
    NO_RULE,
    AlignedCall,
    IndexedCall,
    JoinedCall,
    OpaqueCall,
    Operand,
    ReshapedCall,
    Shape,
    Side,
    Trace,
    Use,
    Value,
)
from lightning_mp.tensor.containers import tensors_in
from lightning_mp.tensor.context import TORCH_PATCHES
from lightning_mp.tensor.custom_functions import SeesCustomFunctions
from lightning_mp.tensor.fallback import name_of
from lightning_mp.tensor.rules.dense import Dense, Lookup
from lightning_mp.tensor.sharded import Proxy
from lightning_mp.tensor.sketch import Sketch, sketch
from lightning_mp.tensor.steps import HANDLERS, Aligned, Composite, Indexed, Joined, Reshaped, Split, describe

MOST_EVENTS = 50_000  # a step that generates text repeats itself long before
_READS = ("__setitem__", "item", "tolist", "numpy")  # they need the values, and return no tensor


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


def _were_together(tensors: list[Tensor]) -> bool:
    """If not, the call has been compared at the gate, or was this rank's own."""
    return not any(t.context.gate or t.context.alone for t in tensors if isinstance(t, Proxy) and t.context)


class Tracer(SeesCustomFunctions):
    """Changes no result. With `compares` it sketches the whole tensors that meet sharded ones."""

    def __init__(self, root: nn.Module, compares: bool = False) -> None:
        super().__init__()
        self.trace, self.sketches, self._compares = Trace.of(root), list[Sketch](), compares
        self.trace.is_guess = False
        self._values, self._numbers = _Seen(), count()  # the number of each tensor that derives from a layer's output
        self._views = _Seen()  # the `_View` of each that derives from a parameter
        for name, parameter in root.named_parameters():
            if name in self.trace.shardable:
                self._views[parameter] = _View(name, tuple(Side(d, range(n)) for d, n in enumerate(parameter.shape)))
        self._layers = {(layer.weight, layer.out_axis) for layer in self.trace.layers if not layer.is_table}
        self._confirmed: set[str] = set()
        self._weights = {layer.weight for layer in self.trace.layers}
        self._dense: dict[str, int] = {}  # weight -> the place of its first dense layer in the trace
        for index, layer in enumerate(self.trace.layers):
            if not layer.is_table:
                self._dense.setdefault(layer.weight, index)

    @contextmanager
    def tracing(self) -> Iterator[None]:
        patches = TORCH_PATCHES.hold()  # without them it would not hear of custom Functions
        with torch.compiler.set_stance("force_eager"), self:
            yield
        del patches

    def custom_function(self, name: str, apply: Callable, args: tuple, kwargs: dict) -> Any:
        """It gets whole tensors, so inside it they are nobody's output."""
        tensors = tensors_in((args, kwargs))
        if len(self.trace.given_whole) < MOST_EVENTS:
            self.trace.given_whole += [(name, self._views[t].parameter) for t in tensors if self._views[t] is not None]
        known = [(t, self._values[t]) for t in tensors if self._values[t] is not None]
        self._record_opaque(name, tensors, CUSTOM_FUNCTION)
        for tensor, _ in known:
            self._values[tensor] = None
        result = apply(*args, **kwargs)
        for tensor, value in known:
            self._values[tensor] = value
        return result

    def __torch_function__(self, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if len(self.trace.events) > MOST_EVENTS or func in HANDLERS:
            return func(*args, **kwargs)
        tensors = tensors_in((args, kwargs))
        known = any(self._values[t] is not None or self._views[t] is not None for t in tensors)
        usual = known and not in_transform() and not any(t.is_nested for t in tensors)
        with unrecorded():
            step = describe(func, args, kwargs) if usual else None
        if isinstance(step, Composite) and step.verbatim:
            with self:
                return step.run()
        sketched = len(self.sketches)
        if self._compares and step is not None:
            self._sketch_operands(name_of(func), step, tensors)
        result = func(*args, **kwargs)
        if len(self.sketches) > sketched and not _were_together(tensors):
            del self.sketches[sketched:]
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
        is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and tensor.numel()
        if self._compares and is_plain and not in_batched_call():
            with unrecorded(), without_torch_function():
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
        if all(self._values[tensor] is None for tensor in tensors):
            return
        if isinstance(step, Joined):
            self.trace.events.append(JoinedCall(name, self._operands(step.elsewhere), self._new(results), step.axis))
        elif isinstance(step, Aligned) and (not step.in_place or self._values[step.operands[0]] is not None):
            operands, reduces_slices = self._operands(step), step.across is not None
            self.trace.events.append(AlignedCall(name, operands, self._new(results), reduces_slices, step.is_loss))
        elif isinstance(step, Reshaped):
            self.trace.events.append(ReshapedCall(name, self._value(step.tensor), self._new(results)[0]))
        elif isinstance(step, (Indexed, Split)):
            self.trace.events.append(IndexedCall(name, self._value(step.tensor), self._new(results), _indices(step)))
        else:
            self._record_opaque(name, tensors, NO_RULE)
            self._new(results)

    def _record_opaque(self, name: str, tensors: list[Tensor], why: str) -> None:
        operands = [self._value(tensor) for tensor in tensors if self._values[tensor] is not None]
        if operands:
            self.trace.events.append(OpaqueCall(name, operands, why))

    def _value(self, tensor: Tensor) -> Value:
        return Value(self._values[tensor], _shape(tensor))

    def _operands(self, step: Aligned) -> list[Operand]:
        return [Operand(*self._value(tensor), step.axes_of(place)) for place, tensor in enumerate(step.operands)]

    def _new(self, results: list[Tensor]) -> list[Value]:
        return [Value(self._number(tensor), _shape(tensor)) for tensor in results]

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
        shape, layers, name = self.trace.shardable[weight], self.trace.layers, layer_name(weight)
        fits = bias is not None and self.trace.shardable[bias.parameter] == (shape[out_axis],)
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


def _shape(tensor: Tensor) -> Shape:
    return (tensor.numel(),) if tensor.is_nested else tuple(tensor.shape)


def _indices(step: Indexed | Split) -> list[list[Any]]:
    """For each result, the index that takes it from the tensor."""
    if isinstance(step, Indexed):
        return [step.index]
    edges, axes = list(accumulate(step.sizes, initial=0)), range(step.tensor.ndim)
    return [[slice(a, b) if d == step.axis else slice(None) for d in axes] for a, b in zip(edges, edges[1:])]
