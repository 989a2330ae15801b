"""A graph with divided tensors among its inputs. They are gathered for one stretch of it at a time."""

import operator
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

from torch import Tensor, fx

from lightning_mp._compat import dynamo
from lightning_mp._compat.tensors import is_alias, version_or_zero
from lightning_mp.params.fsdp.dispatch import PRODUCTS, narrowed_dtype
from lightning_mp.params.fsdp.shards import is_fsdp, state_of
from lightning_mp.params.fsdp.uses import Gathering
from lightning_mp.tensor.compiled.backend import tag_of, takes_a_mirror
from lightning_mp.tensor.compiled.graphs import for_eager_use, inputs_of
from lightning_mp.tensor.compiled.pieces import in_pieces
from lightning_mp.tensor.containers import tensors_in
from lightning_mp.tensor.sharded import WholeView, full_tensor

# A stretch has up to this share of the module's weights whole, but any may have this many bytes.
_SHARE, _LEAST_BYTES = 1 / 8, 32 << 20
_EDITS = {operator.setitem, operator.iadd, operator.isub, operator.imul, operator.itruediv, operator.ipow}


def compile_graph(graph: fx.GraphModule, inputs: Sequence[Any], backend: dynamo.Backend) -> Callable:
    eager, index = for_eager_use(graph), next(index for index, each in enumerate(inputs) if is_fsdp(each))
    return partial(_run, _around_gathers(for_eager_use(graph), inputs, backend), eager, index, tag_of(eager))


def _run(compiled: Callable, eager: Callable, index: int, tag: str, *args: Any) -> Any:
    context = args[index].context
    if context.undecided is not None and context.undecided.in_module_call:
        return context.undecided.decide(partial(_run, compiled, eager, index, tag, *args), tag, args)
    return (compiled if context.in_lockstep and not takes_a_mirror(context, args) else eager)(*args)


def _around_gathers(module: fx.GraphModule, inputs: Sequence[Any], backend: dynamo.Backend) -> fx.GraphModule:
    """Changes `module`. What edits a divided tensor, or lets a view of one out, stays eager and so finds the shares."""
    given = {node: each for node, each in zip(inputs_of(module), inputs) if is_fsdp(each)}
    eager: set[fx.Node] = set()
    for node in module.graph.nodes:
        if node in given or node in eager:
            users = _users_of_memory(node)
            if any(_edits_or_keeps(user, node) for user in users):
                eager |= {user for user in users if user.op != "output"}
    most = max(_SHARE * state_of(next(iter(given.values()))).exchange.total_bytes, _LEAST_BYTES)
    starts, held = set(), set[fx.Node]()
    for node in module.graph.nodes:
        used = {each for each in node.all_input_nodes if each in given}
        if held and used - held and sum(given[each].nbytes for each in held | used) > most:
            starts.add(node)
            held = set()
        held |= used
    sets_modes = any(node.op == "call_function" and dynamo.example_of(node) is None for node in module.graph.nodes)
    narrowed = {node for node in given if not sets_modes and all(user.target in PRODUCTS for user in node.users)}
    return in_pieces(module, eager, backend, starts, lambda operands: _gathering(operands, narrowed))


def _shares_memory(node: Any, source: fx.Node) -> bool:
    values, originals = (
        tensors_in([dynamo.example_of(each)] if isinstance(each, fx.Node) else []) for each in (node, source)
    )
    return any(is_alias(value, original) for value in values for original in originals)


def _users_of_memory(source: fx.Node) -> list[fx.Node]:
    users = list(source.users)
    for user in users:
        if _shares_memory(user, source):
            users += [each for each in user.users if each not in users]
    return users


def _edits_or_keeps(user: fx.Node, source: fx.Node) -> bool:
    if user.op == "output" or any(map(version_or_zero, tensors_in([dynamo.example_of(source)]))):
        return True
    name = (user.target if isinstance(user.target, str) else getattr(user.target, "__name__", "")).partition(".")[0]
    is_in_place = name.endswith("_") or user.target in _EDITS or name in ("__setitem__", "setattr")
    targets = [*(user.args[:1] if is_in_place or user.kwargs.get("inplace") else ()), user.kwargs.get("out")]
    targets += [each for target in targets if isinstance(target, (list, tuple)) for each in target]
    return any(_shares_memory(target, source) for target in targets)


def _gathering(operands: Sequence[fx.Node], narrowed: Collection[fx.Node]) -> Callable:
    are_narrowed = [node in narrowed for node in operands]

    def call(compiled: Callable, *args: Any) -> Any:
        with Gathering() as gathering:

            def use(value: Any, is_narrowed: bool) -> Tensor:
                if not is_fsdp(value):
                    return value
                if isinstance(value, WholeView):
                    return full_tensor(value, "compiled code")
                return gathering.use(value, narrowed_dtype(value) if is_narrowed else None)

            return dynamo.call_nested(compiled, *map(use, args, are_narrowed))

    return call
