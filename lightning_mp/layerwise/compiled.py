"""A graph under the layerwise hybrid. Its sharded layers stay eager: their sizes depend on the other ranks' samples."""

import operator
import zlib
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, fx

from lightning_mp._compat import dynamo
from lightning_mp.layerwise.hidden import FUNCTIONS, METHODS, Hidden
from lightning_mp.tensor.compiled.graphs import checkpointed, inputs_of
from lightning_mp.tensor.compiled.pieces import in_pieces

_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv, operator.pow, operator.neg)


def around_layers(
    module: fx.GraphModule, places: Sequence[int], backend: dynamo.Backend, pairs: bool = True
) -> fx.GraphModule:
    """Changes `module`, whose inputs at `places` are sharded."""
    inputs = inputs_of(module)
    sharded, eager = {inputs[place] for place in places}, set[fx.Node]()
    for node in module.graph.nodes:
        tensors = [each for each in node.all_input_nodes if isinstance(dynamo.example_of(each), (Tensor, tuple, list))]
        if sharded.isdisjoint(tensors):
            continue
        eager.add(node)
        if node.target is checkpointed:  # layers do not pair inside one, in eager code either
            subgraph, *operands = node.args
            inner = [place for place, each in enumerate(operands) if each in sharded]
            around_layers(getattr(module, subgraph.target), inner, backend, pairs=False)
        elif sharded.issuperset(tensors):
            sharded.add(node)
    return in_pieces(module, eager | _pair_layers(module.graph, sharded) if pairs else eager, backend)


def _pair_layers(graph: fx.Graph, sharded: set[fx.Node]) -> set[fx.Node]:
    """Use `Hidden` values where only pointwise calls lie between two layers. Returns the nodes that have to do so."""

    def is_layer(node: fx.Node) -> bool:
        return (
            node.target is F.linear and len(node.args) > 1 and node.args[1] in sharded and node.args[0] not in sharded
        )

    def is_pointwise(node: fx.Node) -> bool:
        known = METHODS if node.op == "call_method" else (*FUNCTIONS, *_ARITHMETIC)
        return node.target is not F.linear and node.target in known and sharded.isdisjoint(node.all_input_nodes)

    def reads_unseen(user: fx.Node, node: fx.Node) -> bool:
        return node not in user.args[1:] and not user.kwargs if is_layer(user) else user in unseen

    unseen: set[fx.Node] = set()  # those whose value reaches nothing but layers
    for node in reversed(graph.nodes):
        if (is_layer(node) or is_pointwise(node)) and all(reads_unseen(user, node) for user in node.users):
            unseen.add(node)
    hidden: list[fx.Node] = []
    for node in graph.nodes:
        if node in unseen and is_layer(node) != any(each in hidden for each in node.all_input_nodes):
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
