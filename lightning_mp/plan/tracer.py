"""Records a `Trace` while a module runs, in a dry run or in a real step."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function

from lightning_mp._compat.dispatch import in_transform, past_one_handler, unobserved
from lightning_mp._compat.recomputation import unrecorded
from lightning_mp._compat.tensors import is_alias, wrapped_tensors
from lightning_mp.init.tensor import Deferred
from lightning_mp.params.four_bit import Dequantised
from lightning_mp.plan.discovery import Layer, layer_name
from lightning_mp.plan.peak import Tally
from lightning_mp.plan.trace import (
    CUSTOM_FUNCTION,
    NO_RULE,
    AlignedCall,
    ByGroupsCall,
    Call,
    IndexedCall,
    JoinedCall,
    LookupCall,
    OpaqueCall,
    ReshapedCall,
    Shape,
    Side,
    Trace,
    Use,
    Value,
)
from lightning_mp.plan.weight_views import View, follow, indices_of
from lightning_mp.tensor.containers import tensors_in
from lightning_mp.tensor.context import TORCH_PATCHES
from lightning_mp.tensor.context_parallel.rules import SAMPLE_RULES
from lightning_mp.tensor.custom_functions import GatheredParameter, SeesCustomFunctions
from lightning_mp.tensor.descriptions import (
    HANDLERS,
    RULES,
    Aligned,
    Composite,
    Indexed,
    Joined,
    Reading,
    Reshaped,
    Split,
    describe,
)
from lightning_mp.tensor.fallback import name_of, run_gathered
from lightning_mp.tensor.geometry import Geometry
from lightning_mp.tensor.kernels import plain
from lightning_mp.tensor.kernels.declared import Declared
from lightning_mp.tensor.rules.channels import ByGroups
from lightning_mp.tensor.rules.contractions import Contraction
from lightning_mp.tensor.rules.convolution import Convolution
from lightning_mp.tensor.rules.dense import Dense
from lightning_mp.tensor.rules.grouped import Grouped
from lightning_mp.tensor.rules.tables import Lookup, LookupByFeatures
from lightning_mp.tensor.sharded import Proxy, is_split

MOST_EVENTS = 50_000  # A step that generates text repeats itself long before this.
_READS = ("__setitem__", "item", "tolist", "numpy")  # These calls need full values but return no tensor.
_DEFAULT_HANDLER = vars(Tensor)["__torch_function__"].__func__
_PRODUCTS, _LOOKUPS = (Dense, Contraction, Grouped, Convolution), (Lookup, LookupByFeatures)


class _TensorFacts:
    """Maps tensors to facts without keeping them alive. A fact is dropped if its tensor changes shape in place."""

    def __init__(self) -> None:
        self._facts: dict[int, tuple[weakref.ref, Shape, Any]] = {}

    def __getitem__(self, tensor: Tensor) -> Any:
        ref, shape, fact = self._facts.get(id(tensor), (None, None, None))
        return fact if ref is not None and ref() is tensor and shape == _shape(tensor) else None

    def __setitem__(self, tensor: Tensor, fact: Any) -> None:
        self._facts[id(tensor)] = (weakref.ref(tensor), _shape(tensor), fact)


def _has_own_functions(kind: Any) -> bool:
    """Returns whether `kind` is a third-party Tensor subclass with its own `__torch_function__`."""
    handler = getattr(kind.__torch_function__, "__func__", _DEFAULT_HANDLER)
    return handler is not _DEFAULT_HANDLER and not issubclass(kind, (Proxy, Deferred, GatheredParameter, nn.Parameter))


class Tracer(SeesCustomFunctions):
    """A function mode that records each call as the rules describe it. It changes no result.

    `plain_functions` are the custom Functions that an earlier dry run has found to be written in torch's operations.
    `tally` is told about the memory of each call.
    """

    def __init__(self, root: nn.Module, plain_functions: Iterable[str] = (), tally: Tally | None = None) -> None:
        super().__init__()
        self.trace = Trace.of(root)
        self.trace.is_guess, self.trace.plain_functions = False, set(plain_functions)
        self._tried: set[type] = set()
        self._tally = tally
        # `_values` has the number of each tensor that derives from a layer's output.
        self._values, self._numbers = _TensorFacts(), count()
        self._views = _TensorFacts()  # This has the `View` of each tensor that derives from a parameter.
        for name, parameter in root.named_parameters():
            if name in self.trace.shardable:
                self._views[parameter] = View.of(name, self.trace.shapes[name])
        self._confirmed: set[str] = set()
        # The indices of each weight's layers in `trace.layers`.
        self._layer_indices: dict[str, list[int]] = defaultdict(list)
        for index, layer in enumerate(self.trace.layers):
            self._layer_indices[layer.weight].append(index)

    @contextmanager
    def tracing(self) -> Iterator[None]:
        patches = TORCH_PATCHES.hold()  # Without the patches, the mode would not see custom Functions.
        with torch.compiler.set_stance("force_eager"), self:
            yield
        del patches

    def _is_known(self, tensor: Tensor) -> bool:
        return self._values[tensor] is not None or self._views[tensor] is not None

    def custom_function(self, cls: type[Function], apply: Callable, args: tuple, kwargs: dict) -> Any:
        """Follows a plain custom Function inside. Any other gets full tensors, so only its call is recorded."""
        name, tensors = cls.__name__, tensors_in((args, kwargs))
        if any(t.is_meta and self._is_known(t) for t in tensors) and cls not in self._tried and not kwargs:
            self._tried.add(cls)
            if plain.is_plain(cls, args):
                self.trace.plain_functions.add(plain.key_of(cls))
        if plain.key_of(cls) in self.trace.plain_functions and plain.can_run(args, kwargs):
            return self._follow_inside(apply, args)
        if len(self.trace.custom_function_weights) < MOST_EVENTS:
            self.trace.custom_function_weights += [
                (name, self._views[t].parameter) for t in tensors if self._views[t] is not None
            ]
        known = [(t, self._values[t]) for t in tensors if self._values[t] is not None]
        if known:
            self.trace.events.append(OpaqueCall(name, [self._value(t) for t, _ in known], [], CUSTOM_FUNCTION))
        for tensor, _ in known:
            self._values[tensor] = None
        result = apply(*args, **kwargs)
        for tensor, value in known:
            self._values[tensor] = value
        if known and self._tally is not None:
            self._tally.note_call(tensors, tensors_in(result), None, gathered_for=name)
        return result

    def _follow_inside(self, apply: Callable, args: tuple) -> Any:
        result = apply(*args)
        for tensor in tensors_in(result):  # Autograd makes a view of an operand that is returned as it is.
            same = [each for each in tensors_in(args) if not self._is_known(tensor) and _is_same(tensor, each)]
            if same:
                self._values[tensor], self._views[tensor] = self._values[same[0]], self._views[same[0]]
        return result

    def __torch_function__(self, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if len(self.trace.events) > MOST_EVENTS or (func in HANDLERS and func not in RULES):
            return func(*args, **kwargs)
        tensors = tensors_in((args, kwargs))
        known = any(map(self._is_known, tensors))
        if any(self._is_known(each) for tensor in tensors for each in wrapped_tensors(tensor)):
            with self:  # The subclass, such as a float8 tensor, will make its own calls on those.
                return past_one_handler(func, args, kwargs)
        usual = known and not in_transform() and not any(t.is_nested for t in tensors)
        with unrecorded():
            description = describe(func, args, kwargs) if usual else None
        if description is None and func in HANDLERS:
            return func(*args, **kwargs)
        if isinstance(description, Composite) and description.verbatim:
            with self:
                return description.run()
        is_taken_over = known and self._note_foreign(tensors)
        if isinstance(description, Declared) and any(each.is_meta for each in tensors):
            result = description.on_meta(tensors)
        else:
            result = run_gathered(func, args, kwargs) if is_taken_over else func(*args, **kwargs)
        results = tensors_in(result)
        if self._tally is not None and results:
            with unobserved():
                gathers = description is None and any(self._values[each] is not None for each in tensors)
                gathers = gathers and not (func in SAMPLE_RULES and any(map(is_split, tensors)))
                self._tally.note_call(tensors, results, description, gathered_for=name_of(func) if gathers else None)
        # The decomposed call saves other tensors than a recomputation would, so it runs a second time just to be
        # traced.
        if isinstance(description, Composite):
            with self, torch.no_grad(), unrecorded():
                twins = tensors_in(description.run())
            for real, twin in zip(results, twins):
                self._values[real], self._views[real] = self._values[twin], self._views[twin]
        elif isinstance(description, Declared):
            # All operands are read before any result is numbered, since a kernel may return its operands.
            operands = [self._operands(description.aligned(place)) for place in range(len(description.axes.results))]
            self.trace.other_uses |= {self._views[t].parameter: name_of(func) for t in tensors if self._views[t]}
            for values, result_value in zip(operands, self._new(results)):
                self.trace.events.append(AlignedCall(name_of(func), values, [result_value]))
        elif known and (results or name_of(func) in _READS):
            self._record(name_of(func), description, tensors, results)
        return result

    def _note_foreign(self, tensors: list[Tensor]) -> bool:
        """Notes the weights that meet a Tensor subclass, which may bypass the rules. Returns whether to gather them."""
        kind = next((type(each) for each in tensors if _has_own_functions(type(each))), None)
        if kind is None:
            return False
        weights = [self._views[each].parameter for each in tensors if self._views[each] is not None]
        self.trace.foreign |= dict.fromkeys(weights, kind.__name__)
        return any(not self.trace.layers[index].is_plain for weight in weights for index in self._layer_indices[weight])

    def _record(self, name: str, description: Any, tensors: list[Tensor], results: list[Tensor]) -> None:
        if isinstance(description, Dequantised):
            self._views[results[0]] = self._views[description.packed]
            return
        if isinstance(description, _LOOKUPS) and self._views[description.table] is not None:
            self._record_lookup(description, results[0])
            return
        if isinstance(description, _PRODUCTS) and any(
            self._record_use(each, results[0]) for each in description.readings()
        ):
            return
        description = (
            description.aligned()
            if isinstance(description, Dense)
            else description.by_groups()
            if isinstance(description, Convolution)
            else description
        )
        self._follow_weights(name, description, tensors, results)
        if any(self._values[tensor] is not None for tensor in tensors):
            self.trace.events.append(self._call(name, description, tensors, results))

    def _call(self, name: str, description: Any, tensors: list[Tensor], results: list[Tensor]) -> Call:
        """Returns the record of a call. Operands are read before results are numbered, since it may work in place."""
        match description:
            case Joined():
                return JoinedCall(name, self._operands(description.elsewhere), self._new(results), description.axis)
            case Aligned() if not description.in_place or self._values[description.operands[0]] is not None:
                flags = description.across is not None, description.is_loss, description.keeps_shards
                return AlignedCall(name, self._operands(description), self._new(results), *flags)
            case Reshaped():
                return ReshapedCall(name, [self._value(description.tensor)], self._new(results))
            case Indexed() | Split():
                return IndexedCall(name, [self._value(description.tensor)], self._new(results), indices_of(description))
            case ByGroups():
                return ByGroupsCall(
                    name, [self._value(description.x)], self._new(results), description.axis, description.groups
                )
        return OpaqueCall(name, list(map(self._value, tensors)), self._new(results), NO_RULE)

    def _value(self, tensor: Tensor, axes: Sequence[int | None] = ()) -> Value:
        return Value(self._values[tensor], _shape(tensor), axes)

    def _operands(self, description: Aligned) -> list[Value]:
        return [self._value(tensor, description.axes_of(index)) for index, tensor in enumerate(description.operands)]

    def _new(self, tensors: list[Tensor]) -> list[Value]:
        """Gives each tensor a new number, and returns their records."""
        for tensor in tensors:
            self._values[tensor] = next(self._numbers)
        return list(map(self._value, tensors))

    def _record_lookup(self, description: Lookup | LookupByFeatures, result: Tensor) -> None:
        view, trace = self._views[description.table], self.trace
        table, shape = view.parameter, trace.shardable[view.parameter]
        trace.lookups[table] += result.numel()
        if view != View.of(table, shape):
            return
        trace.events.append(LookupCall(table, self._new([result])[0]))
        by_features = isinstance(description, LookupByFeatures)
        for index in self._layer_indices[table] if by_features else ():
            if (layer := trace.layers[index]).is_table and not layer.by_features:
                trace.layers[index] = replace(layer, by_features=True)
        # Data-parallel replicas would make a sparse gradient dense.
        if not self._layer_indices[table] and not getattr(description, "is_sparse", False):
            self._add_layer(table, bias=None, in_axis=0, out_axis=1, is_table=True, by_features=by_features)

    def _record_use(self, reading: Reading, result: Tensor) -> bool:
        """Records a product as the use of a layer. Returns False if the `reading` does not fit any weight."""
        view, x = self._views[reading.weight], reading.x
        if view is None:
            return False
        weight, inputs, outputs = view.parameter, view.sides[reading.in_axis], view.sides[reading.out_axis]
        if inputs is None and outputs is not None and reading.weight.shape == self.trace.shardable[weight]:
            # The input axis has been mixed, as it is by weight standardisation.
            inputs = Side(reading.in_axis, range(reading.weight.shape[reading.in_axis]))
            self.trace.merged.add((weight, inputs.axis))
        if inputs is None or outputs is None or inputs.axis == outputs.axis:
            return False
        if weight not in self._confirmed:
            self._confirm(weight, inputs, outputs, reading)
        if self._values[x] is None:
            self._new([x])
        values = self._value(x, list(reading.x_axes)), self._new([result])[0]
        needs_grad = x.requires_grad or not torch.is_grad_enabled()
        multiple = max([reading.multiple, *(self.trace.layers[index].packing for index in self._layer_indices[weight])])
        use = Use(weight, inputs, outputs, *values, needs_grad, reading.x_axis, reading.y_axis, multiple)
        self.trace.events.append(use)
        return True

    def _confirm(self, weight: str, inputs: Side, outputs: Side, reading: Reading) -> None:
        """At a weight's first use, adds a layer that the structure did not show, or corrects a known one's axes."""
        self._confirmed.add(weight)
        layers, shapes = self.trace.layers, self.trace.shardable
        indices = [index for index in self._layer_indices[weight] if not layers[index].is_table]
        stacked = max(inputs.stacked, outputs.stacked)
        found: Any = {"in_axis": inputs.axis, "out_axis": outputs.axis, "groups": reading.groups, "stacked": stacked}
        if any(found.items() <= vars(layers[index]).items() for index in indices):
            return
        bias = None if reading.bias is None else self._views[reading.bias]
        found["bias"] = bias.parameter if bias and shapes[bias.parameter] == (shapes[weight][outputs.axis],) else None
        if indices:
            layers[indices[0]] = replace(layers[indices[0]], **found)
        elif not self._layer_indices[weight]:
            self._add_layer(weight, **found)

    def _add_layer(self, weight: str, **fields: Any) -> None:
        name, layers = layer_name(weight), self.trace.layers
        self._layer_indices[weight].append(len(layers))
        layers.append(Layer(name, weight, shape=self.trace.shardable[weight], aliases=(name,), **fields))

    def _follow_weights(self, name: str, description: Any, tensors: list[Tensor], results: list[Tensor]) -> None:
        """Passes a parameter's `View` on to the results of a call that is not a layer's product."""
        weights = [t for t in tensors if self._views[t] is not None]
        if not weights:
            return
        self.trace.other_uses |= {self._views[each].parameter: name for each in weights}
        source = max(weights, key=lambda t: t.numel())
        # Integer activations are allowed here, since a router's choice may index the experts.
        if not any(self._values[t] is not None and t.is_floating_point() and t is not source for t in tensors):
            for result, view in zip(results, follow(self._views[source], description, source, results)):
                self._views[result] = view


def _is_same(first: Tensor, other: Tensor) -> bool:
    first, other = (each.local if isinstance(each, Proxy) else each for each in (first, other))
    return is_alias(first, other) and Geometry.of(first) == Geometry.of(other)


def _shape(tensor: Tensor) -> Shape:
    return (tensor.numel(),) if tensor.is_nested else tuple(tensor.shape)
