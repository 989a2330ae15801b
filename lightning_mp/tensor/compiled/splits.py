"""Splits a sample in compiled code: the layers that first get it do so eagerly, between compiled pieces."""

from collections.abc import Callable
from typing import Any

from torch import fx, nn

from lightning_mp._compat import dynamo
from lightning_mp.tensor.compiled import graphs
from lightning_mp.tensor.compiled.pieces import in_pieces
from lightning_mp.tensor.context_parallel.layers import Splitter, split
from lightning_mp.tensor.sharded import Proxy


def around_splits(module: fx.GraphModule, inputs: list[Any], backend: dynamo.Backend) -> Callable | None:
    """Removes the splits that would do nothing. Compiles the graph in pieces if any are left, or else returns None."""
    splitter, given = Splitter.active, zip(graphs.inputs_of(module), inputs)
    sharded = {node for node, each in given if isinstance(each, Proxy) and not isinstance(each, nn.Parameter)}
    for graph in [each for each in module.modules() if isinstance(each, fx.GraphModule)]:
        has_splits = bool(graph.graph.find_nodes(op="call_function", target=split))
        for node in list(graph.graph.nodes) if has_splits else ():
            if not sharded.isdisjoint(node.all_input_nodes):
                sharded.add(node)
            if node.target is split:
                x, features, width, _ = node.args
                is_first = graph is module and splitter is not None and x not in sharded
                if is_first and splitter.axis_for(dynamo.example_of(x), features, width) is not None:  # type: ignore[union-attr]
                    sharded.add(node)
                else:
                    node.replace_all_uses_with(x)
                    graph.graph.erase_node(node)
        if has_splits:
            graph.recompile()
    if not module.graph.find_nodes(op="call_function", target=split):
        return None
    twin = graphs.for_eager_use(module)
    return in_pieces(twin, set(twin.graph.find_nodes(op="call_function", target=split)), backend)
