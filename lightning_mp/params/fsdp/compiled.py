"""Compiles a graph with FSDP-sharded inputs in pieces, each of which all-gathers only the weights that it uses."""

import operator
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

from torch import fx

from lightning_mp._compat import dynamo
from lightning_mp._compat.tensors import is_alias, version_or_zero
from lightning_mp.params.fsdp.access import state_of
from lightning_mp.params.fsdp.dispatch import PRODUCTS
from lightning_mp.params.fsdp.uses import Gathering
from lightning_mp.params.placement import is_data_sharded
from lightning_mp.tensor.compiled.backend import tag_of, takes_a_mirror
from lightning_mp.tensor.compiled.graphs import for_eager_use, inputs_of
from lightning_mp.tensor.compiled.pieces import in_pieces
from lightning_mp.tensor.containers import tensors_in

# A piece gathers up to this fraction of the module's weights, or up to this many bytes if that is more.
_FRACTION, _LEAST_BYTES = 1 / 8, 32 << 20
_EDITS = {operator.setitem, operator.iadd, operator.isub, operator.imul, operator.itruediv, operator.ipow}


def compile_graph(graph: fx.GraphModule, inputs: Sequence[Any], backend: dynamo.Backend) -> Callable:
    eager, index = for_eager_use(graph), next(index for index, each in enumerate(inputs) if is_data_sharded(each))
    return partial(_run, _around_gathers(for_eager_use(graph), inputs, backend), eager, index, tag_of(eager))


def _run(compiled: Callable, eager: Callable, index: int, tag: str, *args: Any) -> Any:
    context = args[index].context
    if context.undecided is not None and context.undecided.in_module_call:
        return context.undecided.decide(partial(_run, compiled, eager, index, tag, *args), tag, args)
    return (compiled if context.in_lockstep and not takes_a_mirror(context, args) else eager)(*args)


def _around_gathers(module: fx.GraphModule, inputs: Sequence[Any], backend: dynamo.Backend) -> fx.GraphModule:
    """Compiles `module` in place. Nodes that edit an FSDP-sharded input, or return a view of one, stay eager."""
    sharded = {node: each for node, each in zip(inputs_of(module), inputs) if is_data_sharded(each)}
    eager: set[fx.Node] = set()
    for node in module.graph.nodes:
        if node in sharded or node in eager:
            users = _users_of_memory(node)
            if any(_edits_or_keeps(user, node) for user in users):
                eager |= {user for user in users if user.op != "output"}
    budget = max(_FRACTION * state_of(next(iter(sharded.values()))).weights.total_bytes, _LEAST_BYTES)
    starts, held = set(), set[fx.Node]()
    for node in module.graph.nodes:
        used = {each for each in node.all_input_nodes if each in sharded}
        if held and used - held and sum(sharded[each].nbytes for each in held | used) > budget:
            starts.add(node)
            held = set()
        held |= used
    sets_modes = any(node.op == "call_function" and dynamo.example_of(node) is None for node in module.graph.nodes)
    autocast = {node for node in sharded if not sets_modes and all(user.target in PRODUCTS for user in node.users)}
    return in_pieces(module, eager, backend, starts, lambda operands: _gathering(operands, autocast))


def _shares_memory(node: Any, source: fx.Node) -> bool:
    values, originals = (
        tensors_in([dynamo.example_of(each)] if isinstance(each, fx.Node) else []) for each in (node, source)
    )
    return any(is_alias(value, original) for value in values for original in originals)


def _users_of_memory(source: fx.Node) -> list[fx.Node]:
    """Returns the nodes that use `source` or a view of it."""
    users = list(source.users)
    for user in users:
        if _shares_memory(user, source):
            users += [each for each in user.users if each not in users]
    return users


def _edits_or_keeps(user: fx.Node, source: fx.Node) -> bool:
    """Returns whether `user` may edit the memory of `source`, or lets it leave the graph."""
    if user.op == "output" or any(map(version_or_zero, tensors_in([dynamo.example_of(source)]))):
        return True
    name = (user.target if isinstance(user.target, str) else getattr(user.target, "__name__", "")).partition(".")[0]
    is_in_place = name.endswith("_") or user.target in _EDITS or name in ("__setitem__", "setattr")
    targets = [*(user.args[:1] if is_in_place or user.kwargs.get("inplace") else ()), user.kwargs.get("out")]
    targets += [each for target in targets if isinstance(target, (list, tuple)) for each in target]
    return any(_shares_memory(target, source) for target in targets)


def _gathering(operands: Sequence[fx.Node], autocast: Collection[fx.Node]) -> Callable:
    """Returns a function that gathers a piece's operands and calls it. Those in `autocast` are cast beforehand."""
    are_cast = [node in autocast for node in operands]

    def call(compiled: Callable, *args: Any) -> Any:
        with Gathering() as gathering:
            return dynamo.call_nested(compiled, *map(gathering.use, args, are_cast))

    return call
