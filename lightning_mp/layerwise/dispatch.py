"""Routes calls on sharded tensors while each rank has its own samples."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from lightning_mp._compat.dynamo import Backend
from lightning_mp.layerwise import layers
from lightning_mp.layerwise.compiled import around_layers
from lightning_mp.params.placement import is_data_sharded
from lightning_mp.tensor.compiled.graphs import for_eager_use
from lightning_mp.tensor.containers import map_tensors, tensors_in
from lightning_mp.tensor.descriptions import Aligned, Composite, Description
from lightning_mp.tensor.dispatch import run_on_shards
from lightning_mp.tensor.mode import Mode, Order
from lightning_mp.tensor.placement import Copied
from lightning_mp.tensor.redistribute import redistribute, tracked, with_mean_gradient
from lightning_mp.tensor.rules import pointwise, shapes
from lightning_mp.tensor.rules.autograd import as_sharded, graph_tensor, seeds_of
from lightning_mp.tensor.rules.dense import Dense
from lightning_mp.tensor.rules.tables import Lookup
from lightning_mp.tensor.sharded import Proxy, ShardedTensor, full_tensor, local_tensor


class Layerwise(Mode):
    """The mode of a mesh that runs with `layerwise=True`."""

    splits_samples = True

    def intercepts(self, func: Callable, args: tuple, tensors: list[Tensor]) -> bool:
        return any(
            isinstance(each, Proxy) and each.context is not None and not is_data_sharded(each) for each in tensors
        )

    def run_call(
        self, func: Callable, args: tuple, kwargs: dict, tensors: list[Tensor], proceed: Callable[[], Any]
    ) -> Any:
        if func is torch.autograd.grad:
            return _grad(func, *args, **kwargs)
        return run_on_shards(func, args, kwargs, tensors, partial(_run_described, func, args, kwargs))

    def compile(self, graph: fx.GraphModule, inputs: list[Any], backend: Backend) -> Callable:
        sharded = [index for index, each in enumerate(inputs) if isinstance(each, Proxy)]
        return around_layers(for_eager_use(graph), sharded, backend)

    def all_gather(self, tensor: ShardedTensor, tag: str, order: Order) -> Tensor:
        """Each rank uses the full tensor in its own loss, so the local shard gets the mean of the ranks' gradients."""
        group, tag = tensor.sharding.group, f"gathering {tensor.label} for {tag}"
        local = with_mean_gradient(local_tensor(tensor), group.size)
        return redistribute(local, tensor.sharding, Copied(group), tag, order)


def _run_described(func: Callable, args: tuple, kwargs: dict, description: Description) -> Any:
    """Runs a call that has a rule. Returns NotImplemented to have it run on the full tensors."""
    if isinstance(description, Dense) and isinstance(description.weight, ShardedTensor):
        layer = layers.column if description.weight.sharding.axis == description.out_axis else layers.row
        return layer(description, description.weight, layers.Samples.of(description.x, description.weight))
    if (
        isinstance(description, Lookup)
        and isinstance(description.table, ShardedTensor)
        and description.table.sharding.cut.complete
    ):
        return layers.lookup(description, description.table)
    return description.run() if _is_same_on_all_ranks(description, func, args, kwargs) else NotImplemented


def _is_same_on_all_ranks(description: Description, func: Callable, args: tuple, kwargs: dict) -> bool:
    """Returns whether the call's rule is still valid.

    Rules assume that ordinary operands and numbers are the same on all ranks. Here they may come from a rank's samples.
    """
    if isinstance(description, Composite) or func in shapes.VIEWS:
        return True
    tensors = tensors_in((args, kwargs))
    if not isinstance(description, Aligned) or any(map(tracked, tensors)):
        return False
    only_sharded = not kwargs and all(isinstance(arg, ShardedTensor) for arg in args)
    is_reduction = description.across is not None and len(tensors) == 1
    return description.in_place or only_sharded or is_reduction or func in pointwise.CASTS


def _grad(func: Callable, outputs: Any, inputs: Any, grad_outputs: Any = None, **kwargs: Any) -> Any:
    """Runs `torch.autograd.grad`, so that each rank gets the gradient of its own outputs, as under DDP.

    A backward pass gives a shard the mean over the ranks' losses. So there is one pass for each rank, in which the
    other ranks' outputs are weighted by zero.
    """
    outputs, seeds = seeds_of(outputs, grad_outputs)
    weight = next((x for x in inputs if isinstance(x, ShardedTensor)), None)
    if weight is None:
        return func(outputs, map_tensors(graph_tensor, inputs), seeds, **kwargs)
    if kwargs.get("create_graph"):
        raise RuntimeError(
            f"Under layerwise=True the gradient of {weight.label} cannot be differentiated again. Use layerwise=False, "
            "or replicate the layer with `plan={'<its name>': 'replicate'}`."
        )
    group, own = weight.sharding.group, tuple[Any, ...]()
    seeds = [torch.ones_like(out) if seed is None else seed for out, seed in zip(outputs, seeds)]
    for rank in range(group.size):
        options: dict[str, Any] = kwargs | {"retain_graph": rank < group.size - 1 or kwargs.get("retain_graph")}
        scaled = [seed * (rank == group.rank) for seed in seeds]
        grads = as_sharded(func(outputs, map_tensors(graph_tensor, inputs), scaled, **options), inputs)
        grads = tuple(full_tensor(g, "autograd.grad") * group.size if isinstance(g, Proxy) else g for g in grads)
        if rank == group.rank:
            own = grads
    return own
