"""Compiles a graph for this rank's shards.

A backend traces a graph by running it on fake tensors. The rewritten graph takes local shards and wraps them as sharded
tensors, so the rules run once, during tracing. The backend sees only the local work and the collectives.
"""

import traceback
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, fx

from lightning_mp._compat import dynamo
from lightning_mp._compat.autograd import compiled_node, next_node_number
from lightning_mp._compat.dispatch import tree_map_only
from lightning_mp._compat.tensors import is_view
from lightning_mp.comm import labels
from lightning_mp.comm.group import TracedGroup
from lightning_mp.comm.transports.base import HALVES
from lightning_mp.tensor.compiled.graphs import examples_in, inputs_of
from lightning_mp.tensor.compiled.operands import GraphOperands
from lightning_mp.tensor.context import Context, context_of
from lightning_mp.tensor.effects import Effects
from lightning_mp.tensor.geometry import replicated_view
from lightning_mp.tensor.placement import Shard
from lightning_mp.tensor.sharded import Lineage, Proxy, ReplicatedView, ShardedTensor, wrap

# The relative difference that other kernels may cause in a result, by dtype.
_TOLERANCES: dict[Any, float] = {**dict.fromkeys(HALVES, 2e-2), torch.float32: 1e-4, torch.complex64: 1e-4}


class Untraceable(Exception):
    """The graph needs a sharded tensor's values or memory, or an answer from another rank."""

    def __init__(self, why: str, node: str | None = None) -> None:
        super().__init__(why)
        self.node = node  # the name of the offending node, if known


class _Input(NamedTuple):
    place: int  # the index among the graph's inputs
    kind: type[ShardedTensor]
    sharding: Shard
    gathers_output: bool
    scatters_output: bool

    @classmethod
    def of(cls, tensor: ShardedTensor, place: int) -> Self:
        return cls(place, type(tensor), tensor.sharding, tensor.gathers_output, tensor.scatters_output)


class _Output(NamedTuple):
    """Describes how to wrap a shard that the graph returns."""

    sharding: Shard
    label: str
    viewed: tuple[int, tuple] | None  # for a view of an input: that input's number, and the view calls
    as_replicated_view: tuple | None  # the remaining arguments of `replicated_view`


class LocalGraph:
    """A graph that is compiled for the local shards. `places` lists the sharded tensors among the `inputs`."""

    def __init__(self, module: fx.GraphModule, inputs: list[Any], places: list[int], backend: dynamo.Backend) -> None:
        self._inputs = [_Input.of(inputs[place], place) for place in places]
        self._outputs: dict[int, _Output | int] = {}  # by output index; an int means that this input is returned
        self._edits = Counter[str]()
        self.edits_inputs = self.draws = False
        self._given: Sequence[Any] = ()  # the sharded inputs of the current call
        self._trace: _Trace | None = None
        self._tolerance = max(_TOLERANCES.get(getattr(each, "dtype", None), 1e-9) for each in examples_in(module))
        self._size = len(module.graph.nodes)
        self._operands, self._has_run = GraphOperands(module, places), False
        self._rewrite(module)
        shards = [each.local if place in places else each for place, each in enumerate(inputs)]
        try:
            with dynamo.tracing_collectives():
                self._compiled = backend(module, shards)
        except Exception as error:
            if (cause := _raised_by_a_rule(error)) is None:
                raise
            raise Untraceable(str(cause).partition("\n")[0], _node_that_raised(cause, module)) from error
        finally:
            self._trace = None

    def _rewrite(self, module: fx.GraphModule) -> None:
        def enter(*shards: Tensor) -> Sequence[ShardedTensor]:
            if self._given and shards[0] is self._given[0].local:  # the backend runs the graph without tracing it
                return self._given
            self._trace = _Trace(self._inputs, shards)
            return self._trace.tensors

        def leave(*results: Any) -> Sequence[Any]:
            trace, self._trace = self._trace, None
            if trace is None:
                return [*results, *[None] * len(self._views)]
            self._outputs = {i: trace.describe(each) for i, each in enumerate(results) if isinstance(each, Proxy)}
            self._edits, self.draws = trace.effects.edits, trace.effects.has_drawn
            self.edits_inputs = trace.has_edited_inputs()
            gathered = [
                results[i].cached_base() if isinstance(results[i], ReplicatedView) else None for i in self._views
            ]
            return [each.local if isinstance(each, Proxy) else each for each in results] + gathered

        graph = module.graph
        placeholders, output = inputs_of(module), graph.output_node()
        sharded = [placeholders[each.place] for each in self._inputs]
        with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
            entered: Any = fx.Proxy(graph.call_function(enter))
            for number, node in enumerate(sharded):
                full = entered[number].node
                full.meta["example_value"] = node.meta["example_value"]
                node.replace_all_uses_with(full)
                dynamo.take_part_as_input(node)
            entered.node.args = tuple(sharded)
        results: Any = output.args[0]
        # For each view that it returns, the graph also returns the gathered base, if there is one.
        examples = [dynamo.example_of(node) if isinstance(node, fx.Node) else None for node in results]
        self._views = [place for place, each in enumerate(examples) if isinstance(each, Tensor) and is_view(each)]
        with graph.inserting_before(output):
            left: Any = fx.Proxy(graph.call_function(leave, tuple(results)))
            output.args = (tuple(left[place].node for place in range(len(results) + len(self._views))),)
        module.recompile()

    def __call__(self, args: Sequence[Any], context: Context) -> Sequence[Any]:
        given, shards = [args[each.place] for each in self._inputs], list(args)
        for each, tensor in zip(self._inputs, given):
            shards[each.place] = tensor.local
        names, before, self._given = labels.table([tensor.label for tensor in given]), self._given, given
        since, random_state = next_node_number(), None if self._has_run else _random_state(given[0].device)
        try:
            results = labels.call_with(names, self._compiled, *shards)
        finally:
            self._given = before
        if (node := compiled_node([*results, *shards] if self.edits_inputs else results, since)) is not None:
            node.register_prehook(lambda _: labels.use(names))
        if random_state is not None:  # the first run shows whether the graph draws random numbers
            self.draws, self._has_run = self.draws or not random_state.equal(_random_state(given[0].device)), True
        if (effects := context.effects) is not None:
            for label, count in self._edits.items():
                effects.edits[label.translate(names)] += count
            if self.draws and not effects.is_in_hook:
                effects.before_drawing(given[0].sharding.group, self._size)
        results = self._with_sharded_tensors(list(results), given, names)
        if (check := context.check) is not None:
            check.compiled_rounding = max(check.compiled_rounding, self._tolerance)
            if check.is_recording():
                self._operands.record(check, args, given, results)
        return results

    def _with_sharded_tensors(self, results: list, given: Sequence[ShardedTensor], names: dict[int, str]) -> list:
        for place, output in self._outputs.items():
            if not isinstance(results[place], Proxy):
                results[place] = _restored(output, results[place], given, names)
        for place in reversed(self._views):
            gathered = results.pop()
            if gathered is not None and results[place].local.grad_fn is not None:
                results[place].cache = dynamo.count_edits(results[place].local), gathered
        return results


def _random_state(device: torch.device) -> Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


def _restored(output: _Output | int, local: Tensor, given: Sequence[ShardedTensor], names: dict[int, str]) -> Tensor:
    if isinstance(output, int):
        return given[output]
    tensor = wrap(local, output.sharding, label=output.label.translate(names))
    if output.viewed is not None and (viewed := given[output.viewed[0]]).is_of_parameter():
        root, calls = viewed.as_lineage()
        tensor.make_view(Lineage(root, calls + output.viewed[1]))
    return tensor if output.as_replicated_view is None else replicated_view(tensor, *output.as_replicated_view)


class _Trace:
    """One run of the graph on fake tensors. It has its own groups and context, so it changes no real state."""

    def __init__(self, inputs: Sequence[_Input], shards: Sequence[Tensor]) -> None:
        groups = TracedGroup.for_all({each.sharding.group for each in inputs})
        self._context = context_of(next(iter(groups.values())))
        self.effects = self._context.effects = Effects()
        self._context.replicated_inputs.shares_leaves = self._context.gathered_inputs.shares_leaves = True
        self._context.by_tokens = frozenset(labels.placeholder(n) for n, t in enumerate(inputs) if t.scatters_output)
        self._context.sample_group = groups.get(context_of(inputs[0].sharding.group).sample_group)  # type: ignore[arg-type]
        self.tensors: list[ShardedTensor] = []
        for number, (each, local) in enumerate(zip(inputs, shards)):
            sharding = each.sharding._replace(group=groups[each.sharding.group])
            self.tensors.append(wrap(local, sharding, each.kind, labels.placeholder(number)))
            self.tensors[-1].gathers_output = each.gathers_output
        self._numbers = {tensor.number: number for number, tensor in enumerate(self.tensors)}
        self._shards = [(local, dynamo.count_edits(local)) for local in shards]

    def has_edited_inputs(self) -> bool:
        if any(getattr(tensor, "local", None) is not local for tensor, (local, _) in zip(self.tensors, self._shards)):
            raise Untraceable("it gives one another shape or other memory in place")
        return any(dynamo.count_edits(local) != count for local, count in self._shards)

    def describe(self, tensor: Any) -> _Output | int:
        for number, each in enumerate(self.tensors):
            if each is tensor:
                return number
        base, as_replicated_view = tensor, None
        if isinstance(tensor, ReplicatedView):
            base = tensor.base
            as_replicated_view = _fixed((tensor.order, tensor.kind, tensor.geometry, tensor.on_one_device))
        viewed = None
        if base.lineage is not None and (source := self._numbers.get(base.lineage.root.number)) is not None:
            is_dynamic = any(isinstance(size, torch.SymInt) for size in self.tensors[source].shape)
            viewed = None if is_dynamic else (source, _fixed(base.lineage.calls))
        return _Output(base.sharding._replace(group=base.sharding.group.real), tensor.label, viewed, as_replicated_view)


def _fixed(value: Any) -> Any:
    """Replaces symbolic sizes by their values. The graph is then recompiled when those change."""
    if isinstance(value, slice):
        return slice(*_fixed((value.start, value.stop, value.step)))
    if isinstance(value, (tuple, list)):
        return getattr(value, "_make", type(value))([_fixed(item) for item in value])
    return tree_map_only(torch.SymInt, int, value)


def _node_that_raised(error: BaseException, module: fx.GraphModule) -> str | None:
    values = (value for frame, _ in traceback.walk_tb(error.__traceback__) for value in frame.f_locals.values())
    nodes = [each for each in values if isinstance(each, fx.Node) and each.graph is module.graph]
    return nodes[-1].name if nodes else None


def _raised_by_a_rule(error: BaseException | None) -> BaseException | None:
    """Returns the first exception in the chain of causes that passed through code for sharded tensors, if any."""
    while error is not None:
        modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__))
        is_ours = any(name.startswith("lightning_mp.tensor.") and name != __name__ for name in modules)
        if is_ours or isinstance(error, Untraceable):
            return error
        error = error.__cause__ or error.__context__
    return None
