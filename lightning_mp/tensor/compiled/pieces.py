"""Runs some calls of a graph eagerly, and compiles the segments between them."""

import operator
from collections.abc import Callable, Collection
from itertools import accumulate, count, groupby
from typing import Any

import torch
from torch import fx

from lightning_mp._compat import dynamo

_numbers = count()


def in_pieces(
    module: fx.GraphModule,
    eager: Collection[fx.Node],
    backend: dynamo.Backend,
    starts: Collection[fx.Node] = (),
    caller_for: Callable[[list[fx.Node]], Callable] = lambda _: dynamo.call_nested,
) -> fx.GraphModule:
    """Rewrites `module` in place. Each segment is compiled on its first run, and a new one begins at each of `starts`.

    `caller_for(operand nodes)` returns the function that is called with the compiled segment and the operands' values.
    """

    def is_eager(node: fx.Node) -> bool:
        unpacks = node.target is operator.getitem and isinstance(dynamo.example_of(node.args[0]), (tuple, list))  # type: ignore[arg-type]
        sets_a_mode = node.op == "call_function" and dynamo.example_of(node) is None  # as `no_grad` and `autocast` do
        return node in eager or sets_a_mode or (unpacks and node.args[0] in eager)

    work = [node for node in module.graph.nodes if node.op.startswith("call_")]
    parts = dict(zip(work, accumulate(node in starts for node in work)))
    grouped = groupby(work, lambda node: (is_eager(node), parts[node]))
    for stretch in [list(nodes) for (stays, _), nodes in grouped if not stays]:
        _compile_stretch(module, stretch, backend, caller_for)
    module.recompile()
    return module


def _as_function(module: fx.GraphModule) -> Callable:
    """Wraps a graph in a function with its own code object.

    Dynamo compiles nothing that starts in FX's own code, and it keeps its cache and recompile count per code object.
    """

    def call(*args: Any) -> Any:
        return module(*args)

    call.__code__ = call.__code__.replace(co_name=f"stretch_{next(_numbers)}", co_filename=f"<{__name__}>")
    return call


def _compile_stretch(
    module: fx.GraphModule, nodes: list[fx.Node], backend: dynamo.Backend, caller_for: Callable
) -> None:
    piece, copies, inside = fx.Graph(), dict[fx.Node, fx.Node](), set(nodes)
    needed = dict.fromkeys(each for node in nodes for each in node.all_input_nodes if each not in inside)
    operands = [each for each in needed if each.op != "get_attr"]
    copies.update((each, piece.placeholder(each.name)) for each in operands)
    for node in [*(each for each in needed if each.op == "get_attr"), *nodes]:
        copies[node] = piece.node_copy(node, copies.__getitem__)
    results = [node for node in nodes if not inside.issuperset(node.users)]
    piece.output(tuple(copies[node] for node in results))
    compiled = torch.compile(_as_function(fx.GraphModule(module, piece)), backend=backend)
    caller = caller_for(operands)

    def stretch(*args: Any) -> Any:
        return caller(compiled, *args)

    with module.graph.inserting_before(nodes[-1].next):
        call: Any = fx.Proxy(module.graph.call_function(stretch, tuple(operands)))
        for place, node in enumerate(results):
            node.replace_all_uses_with(call[place].node)
    for node in reversed(nodes):
        module.graph.erase_node(node)
