"""Keeps logits pending in compiled code: a head and the calls on its result run eagerly, between compiled pieces."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, fx

from lightning_mp._compat import dynamo
from lightning_mp.tensor.compiled import graphs
from lightning_mp.tensor.compiled.pieces import in_pieces
from lightning_mp.tensor.logits.heads import head
from lightning_mp.tensor.logits.pending import LOSSES, RECORDED
from lightning_mp.tensor.sharded import Pending

_RECORDED, _LOSSES = ({each.__name__.strip("_") for each in funcs} for funcs in (RECORDED, LOSSES))


def _name(node: fx.Node) -> str:
    """Returns the name of a call, whether that is a method, a function or an operator."""
    return str(getattr(node.target, "__name__", node.target)).strip("_")


def _pending_from(source: fx.Node) -> tuple[set[fx.Node], set[fx.Node]]:
    """Returns the nodes that would be pending, and those that use one of them."""
    pending, users = {source}, set[fx.Node]()
    for node in source.graph.nodes:
        if node.op != "output" and not pending.isdisjoint(node.all_input_nodes):
            users.add(node)
            pending.update([node] if _name(node) in _RECORDED else [])
    return pending, users


def around_pending_logits(module: fx.GraphModule, inputs: list[Any], backend: dynamo.Backend) -> Callable | None:
    """Compiles the graph in pieces, or returns None if it has no logits that can stay pending."""
    for graph in [each for each in module.modules() if isinstance(each, fx.GraphModule)]:
        for node in graph.graph.find_nodes(op="call_function", target=head):
            pending, users = _pending_from(node)
            needs_values = [each for each in users - pending if isinstance(dynamo.example_of(each), Tensor)]
            if graph is not module or not _LOSSES.issuperset(map(_name, needs_values)):
                node.target = F.linear  # They would be built anyway, and the compiler may as well see that.
                graph.recompile()
    given = [isinstance(each, Pending) for each in inputs]
    if not any(given) and not any(node.target is head for node in module.graph.nodes):
        return None
    twin = graphs.for_eager_use(module)
    heads = [node for node in twin.graph.nodes if node.target is head]
    sources = heads + [node for node, is_pending in zip(graphs.inputs_of(twin), given) if is_pending]
    return in_pieces(twin, {*heads, *(user for each in sources for user in _pending_from(each)[1])}, backend)
