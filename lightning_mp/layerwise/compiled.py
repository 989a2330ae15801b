"""Compiles a graph under `layerwise`. Sharded layers stay eager, as their sizes depend on other ranks' samples."""

import operator
import zlib
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, fx

from lightning_mp._compat import dynamo
from lightning_mp.layerwise.hidden import ARITHMETIC, FUNCTIONS, METHODS, Hidden
from lightning_mp.tensor.compiled.graphs import checkpointed, inputs_of
from lightning_mp.tensor.compiled.pieces import in_pieces

_FUNCTIONS = FUNCTIONS | {getattr(operator, name) for name in (*ARITHMETIC, "neg")}


def around_layers(
    module: fx.GraphModule, indices: Sequence[int], backend: dynamo.Backend, pairs: bool = True
) -> fx.GraphModule:
    """Compiles the pieces between the sharded layers, in place. `indices` says which inputs are sharded."""
    inputs = inputs_of(module)
    sharded, eager = {inputs[index] for index in indices}, set[fx.Node]()
    for node in module.graph.nodes:
        tensors = [each for each in node.all_input_nodes if isinstance(dynamo.example_of(each), (Tensor, tuple, list))]
        if sharded.isdisjoint(tensors):
            continue
        eager.add(node)
        if node.target is checkpointed:  # Layers do not pair inside a checkpoint, as in eager code.
            subgraph, *operands = node.args
            inner = [index for index, each in enumerate(operands) if each in sharded]
            around_layers(getattr(module, subgraph.target), inner, backend, pairs=False)
        elif sharded.issuperset(tensors):
            sharded.add(node)
    return in_pieces(module, eager | _pair_layers(module.graph, sharded) if pairs else eager, backend)


def _pair_layers(graph: fx.Graph, sharded: set[fx.Node]) -> set[fx.Node]:
    """Pairs layers that have only pointwise calls between them. Returns the nodes that now handle `Hidden` values."""

    def is_layer(node: fx.Node) -> bool:
        return (
            node.target is F.linear and len(node.args) > 1 and node.args[1] in sharded and node.args[0] not in sharded
        )

    def is_pointwise(node: fx.Node) -> bool:
        known = METHODS if node.op == "call_method" else _FUNCTIONS
        return node.target is not F.linear and node.target in known and sharded.isdisjoint(node.all_input_nodes)

    def keeps_private(user: fx.Node, node: fx.Node) -> bool:
        return node not in user.args[1:] and not user.kwargs if is_layer(user) else user in private

    private: set[fx.Node] = set()  # nodes whose value reaches nothing but sharded layers
    for node in reversed(graph.nodes):
        if (is_layer(node) or is_pointwise(node)) and all(keeps_private(user, node) for user in node.users):
            private.add(node)
    hidden: list[fx.Node] = []
    for node in graph.nodes:
        if node in private and is_layer(node) != any(each in hidden for each in node.all_input_nodes):
            hidden.append(node)
    block, touched = zlib.crc32(" ".join(node.name for node in hidden).encode()), set(hidden)
    for node in [node for node in graph.nodes if is_layer(node)]:
        if node in hidden:
            with graph.inserting_before(node):
                node.update_arg(0, start := graph.call_function(_hide, (node.args[0], block)))
            touched.add(start)
        elif node.args[0] in hidden:
            with graph.inserting_after(node):
                touched.add(end := graph.call_function(_own_samples))
            node.replace_all_uses_with(end)
            end.args = (node,)
    return touched


def _hide(value: Tensor, block: int) -> Hidden:
    return Hidden(value, block)


def _own_samples(value: Hidden) -> Tensor:
    return value.own_samples()
