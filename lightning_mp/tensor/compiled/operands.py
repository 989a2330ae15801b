"""Tells the `ConsistencyCheck` about a compiled graph, whose individual calls it cannot see.

Ranks may break their graphs at different points. So inputs and constants are compared only between graphs of the same
structure. Other graphs are compared by their calls, if they come from the same function and use the same sharded
tensors.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx

from lightning_mp._compat import dynamo
from lightning_mp.tensor.compiled.graphs import inputs_of, nodes_in
from lightning_mp.tensor.consistency import Arguments, ConsistencyCheck


class GraphOperands:
    """`places` lists the sharded inputs. Values that reach neither these nor a gradient may differ between ranks."""

    def __init__(self, module: fx.GraphModule, places: Sequence[int]) -> None:
        inputs = inputs_of(module)
        sharded = {inputs[place] for place in places}
        mixed = _with_ancestors(module, lambda node: not sharded.isdisjoint(node.all_input_nodes))
        needed = mixed | _with_ancestors(module, lambda node: getattr(dynamo.example_of(node), "requires_grad", False))
        self._places = [place for place, node in enumerate(inputs) if node in needed and node not in sharded]

        calls = {each: getattr(each.target, "__name__", str(each.target)) for each in nodes_in(module)}
        calls = {node: name for node, name in calls.items() if node.op.startswith("call_")}
        self._function = Arguments.of(dynamo.traced_function(), (), {})
        self._structure = Arguments.of("", [(name, len(node.all_input_nodes)) for node, name in calls.items()], {})
        on_tensors = [name for node, name in calls.items() if node in mixed and _is_tensor(node)]
        self._calls = Arguments.of("", on_tensors, {}).checksum()
        with_constants = [node for node in calls if node in needed or node.graph is not module.graph]
        self._constants = sum(
            Arguments.of(calls[node], node.args, node.kwargs).checksum()
            for node in with_constants
            if calls[node] not in ("to", "cuda")  # each rank has its own device
        )

    def record(self, check: ConsistencyCheck, args: Sequence[Any], sharded: Sequence[Any], results: Sequence) -> None:
        operands, label = [args[place] for place in self._places], sharded[0].label
        check.note_checksum(check.note_call(self._function, sharded, (), False), label, self._calls)
        key = check.note_call(self._structure, sharded, [each for each in operands if isinstance(each, Tensor)], False)
        check.note_checksum(key, label, self._constants + Arguments.of("", operands, {}).checksum())
        check.note_compiled_results(key, label, results)


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(dynamo.example_of(node), Tensor)


def _with_ancestors(module: fx.GraphModule, is_chosen: Callable[[fx.Node], bool]) -> set[fx.Node]:
    found = set[fx.Node]()
    for node in reversed(module.graph.nodes):
        if node.op != "output" and (node in found or is_chosen(node)):
            found.update((node, *node.all_input_nodes))
    return found
