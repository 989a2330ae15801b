"""Makes copies of Dynamo's graphs in which every call on a sharded tensor reaches its rule."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint, noop_context_fn

from lightning_mp._compat import dynamo
from lightning_mp.tensor.bypasses import gathering
from lightning_mp.tensor.descriptions import RULES, handles
from lightning_mp.tensor.parameters import assign_data


@handles(dynamo.REGION)
def _inline(func: Callable, subgraph: Callable, identifier: Any, *operands: Any) -> Any:
    return subgraph(*operands)


@handles(*dynamo.SET_DATA)
def _set_data(func: Callable, target: Tensor, value: Tensor) -> Tensor:
    assign_data(target, value)
    return target


def inputs_of(module: fx.GraphModule) -> list[fx.Node]:
    return [node for node in module.graph.nodes if node.op == "placeholder"]


def _subgraphs(module: fx.GraphModule) -> Iterator[fx.GraphModule]:
    """Yields the module itself and all graphs nested in it."""
    return (each for each in module.modules() if isinstance(each, fx.GraphModule))


def nodes_in(module: fx.GraphModule) -> Iterator[fx.Node]:
    return (node for each in _subgraphs(module) for node in each.graph.nodes)


def examples_in(module: fx.GraphModule) -> Iterator[Any]:
    return map(dynamo.example_of, nodes_in(module))


def add_rules_for_primitives() -> None:
    RULES.update(dict.fromkeys(dynamo.pointwise_primitives(), RULES[torch.addcmul]))


def for_sharded_tensors(module: fx.GraphModule) -> fx.GraphModule:
    twin = dynamo.copy_of(module)
    for each in _subgraphs(twin):
        for node in list(each.graph.nodes):
            if node.op == "call_function" and node.target in dynamo.ATTRIBUTES:
                node.target, node.args = getattr, (*node.args, dynamo.ATTRIBUTES[node.target])
            elif dynamo.enters_a_transform(node.target):
                node.target = gathering(node.target)
            elif isinstance(size := dynamo.example_of(node), torch.SymInt) and size.node.expr.is_number:
                for user in list(node.users):  # the rules accept an axis, for example, only as a plain int
                    if user.op != "output":
                        user.replace_input_with(node, int(size))  # type: ignore[arg-type]
        each.recompile()
    return twin


def for_eager_use(module: fx.GraphModule) -> fx.GraphModule:
    """Returns a copy that can run without a backend.

    Dynamo's checkpoint operator alone would not replay random numbers.
    """
    twin = for_sharded_tensors(module)
    for each in _subgraphs(twin):
        for node in each.graph.nodes:
            if node.target is dynamo.CHECKPOINT:
                node.target, node.kwargs = checkpointed, {}
        each.recompile()
    return twin


def checkpointed(subgraph: fx.GraphModule, *args: Any) -> Any:
    context_fn = subgraph.meta.get(dynamo.CHECKPOINT_CONTEXT, noop_context_fn)
    return checkpoint(subgraph, *args, use_reentrant=False, context_fn=context_fn)
