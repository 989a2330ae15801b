"""Wraps the user's compiler backend for each graph that has a sharded input, a head or a layer that splits a sample."""

import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, fx

from lightning_mp._compat import dynamo
from lightning_mp._compat.notices import rank_zero_warn
from lightning_mp._compat.tensors import is_alias
from lightning_mp.tensor import mirrors
from lightning_mp.tensor.compiled import graphs
from lightning_mp.tensor.compiled.local_graph import LocalGraph, Untraceable
from lightning_mp.tensor.compiled.logits import around_pending_logits
from lightning_mp.tensor.compiled.pieces import in_pieces
from lightning_mp.tensor.compiled.splits import around_splits
from lightning_mp.tensor.sharded import Proxy, ReplicatedView


class ShardedBackend:
    def __init__(self, backend: dynamo.Backend) -> None:
        self._backend, self.__name__ = backend, getattr(backend, "__name__", "backend")

    def __call__(self, module: fx.GraphModule, inputs: list[Any]) -> Callable:
        for around in (around_splits, around_pending_logits):
            if (pieces := around(module, inputs, self._backend)) is not None:
                return pieces
        places = [place for place, each in enumerate(inputs) if isinstance(each, Proxy)]
        if not places:  # the graph only reads their shapes, or passes them through
            return self._backend(module, inputs)
        graphs.add_rules_for_primitives()
        for mode in next((each.context.modes for each in inputs if isinstance(each, Proxy) and each.context), ()):
            if (compiled := mode.compile(module, inputs, self._backend)) is not None:
                return compiled
        eager = graphs.for_eager_use(module)
        views = [node for node, each in zip(graphs.inputs_of(eager), inputs) if isinstance(each, ReplicatedView)]
        if views:
            return in_pieces(eager, {user for node in views for user in node.users}, self._backend)
        try:
            on_shards = LocalGraph(graphs.for_sharded_tensors(module), inputs, places, self._backend)
        except Untraceable as error:
            rank_zero_warn(f"torch.compile leaves a use of sharded tensors uncompiled, since {error}.")
            targets = [node.target for node in eager.graph.nodes if node.name == error.node and node.op != "output"]
            alike = {node for node in eager.graph.nodes if node.target in targets}
            return in_pieces(eager, alike, self._backend) if alike else eager
        return partial(_run, on_shards, eager, places, tag_of(eager))


def tag_of(graph: fx.GraphModule) -> str:
    """Returns a name for the graph that is the same on all ranks that run the same code."""
    return f"compiled code ({zlib.crc32(graph.code.encode()):x})"


def takes_a_mirror(context: Any, args: tuple) -> bool:
    """Returns whether the graph could write to a mirror. The shard could not follow that in the middle of the graph."""
    values = [mirror.value for _, ref in context.mirrors if (mirror := ref()) is not None]
    return bool(values) and any(is_alias(each, value) for each in args if type(each) is Tensor for value in values)


def _run(on_shards: LocalGraph, eager: Callable, places: list[int], name: str, *args: Any) -> Any:
    """Runs the compiled graph, or the eager one if each call on a sharded tensor needs to be dispatched by itself."""
    context = args[places[0]].context
    if not context.in_lockstep and (context.undecided is None or on_shards.edits_inputs):
        return eager(*args)
    if on_shards.draws and context.effects is not None and context.effects.is_in_hook:
        return eager(*args)
    if context.mirrors:
        if on_shards.edits_inputs or takes_a_mirror(context, args):
            return eager(*args)
        for place in places:
            mirrors.flush(args[place].local)
    if context.undecided is not None:
        return context.undecided.decide(partial(_run, on_shards, eager, places, name, *args), name, args)
    return on_shards(args, context)
