"""Classifies calls for the roll call, and runs them on a rank that is solo."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lightning_mp._compat.dispatch import in_forward_ad, in_transform
from lightning_mp._compat.operators import works_on_lists
from lightning_mp._compat.tensors import version_or_zero
from lightning_mp.params.placement import is_data_sharded
from lightning_mp.tensor.calls import AUTOGRAD, changes_nothing, differentiate, edited_by
from lightning_mp.tensor.containers import tensors_in
from lightning_mp.tensor.descriptions import Composite, describe
from lightning_mp.tensor.fallback import name_of, run_gathered
from lightning_mp.tensor.mode import Turn
from lightning_mp.tensor.records import record_of
from lightning_mp.tensor.redistribute import tracked
from lightning_mp.tensor.rules import pointwise, shapes
from lightning_mp.tensor.rules.dense import Dense
from lightning_mp.tensor.sharded import Proxy, ReplicatedView, ShardedTensor, full_tensor, is_gradient

if TYPE_CHECKING:
    from lightning_mp.run.solo.reader import Reader


def turn_of(func: Callable, args: tuple, kwargs: dict) -> Turn:
    if func in AUTOGRAD:
        return Turn.GRADIENT
    targets = edited_by(func, args, kwargs)
    if not targets:
        return Turn.READ
    is_of_training = ((record := record_of(each)) is None or record.is_owned or is_gradient(each) for each in targets)
    return Turn.EDIT_OF_WEIGHTS if any(is_of_training) else Turn.EDIT


def is_per_replica(func: Callable, args: tuple, kwargs: dict) -> bool:
    """Returns whether replicas may differ in a call on a tensor that they shard: a view, or a use on their data."""
    tensors = tensors_in((args, kwargs))
    has_data = any(each.ndim and not is_data_sharded(each) for each in tensors)
    return any(map(is_data_sharded, tensors)) and (has_data or func in shapes.MAY_VIEW or func in AUTOGRAD)


def run_solo(reader: "Reader", func: Callable, args: tuple, kwargs: dict) -> Any:
    if func in AUTOGRAD:
        return differentiate(reader.in_graph, full_tensor, func, args, kwargs)
    if targets := edited_by(func, args, kwargs):
        for target in targets:
            if isinstance(target, (ShardedTensor, ReplicatedView)):  # an earlier target may have shared its memory
                if tracked(target):  # it would lose its node in the graph
                    reader.reject_edit(target.label)
                reader.make_own(target)
        return func(*args, **kwargs)
    if works_on_lists(name_of(func)) and args and len(args[0]) > 1:
        return _one_at_a_time(func, args, kwargs)
    if func in pointwise.CASTS and changes_nothing(func, args, kwargs):
        return args[0]
    description = None if in_transform() or in_forward_ad() else describe(func, args, kwargs)
    if isinstance(description, Composite) and description.verbatim:
        return description.run()
    if isinstance(description, Dense) and isinstance(description.weight, Proxy) and tracked(description.x):
        return _saving_no_weight(reader, description)
    return run_gathered(func, args, kwargs)


def _one_at_a_time(func: Callable, args: tuple, kwargs: dict) -> Any:
    places = range(len(args[0]))
    results = [func(*([a[i]] if isinstance(a, (list, tuple)) else a for a in args), **kwargs) for i in places]
    return args[0] if name_of(func).endswith("_") else tuple(result[0] for result in results)


def _saving_no_weight(reader: "Reader", description: Dense) -> Tensor:
    """Runs a linear layer under a checkpoint, so that the backward pass fetches the full weight again.

    Otherwise the graph would hold every full weight at once.
    """
    call, weight = description.call, description.weight.local  # type: ignore[attr-defined]
    versions = version_or_zero(weight), version_or_zero(description.x)

    def product() -> Tensor:
        if versions != (version_or_zero(weight), version_or_zero(description.x)):
            raise RuntimeError(f"{description.weight.label} or its input was edited in place after the forward pass.")  # type: ignore[attr-defined]
        with reader.again():
            return run_gathered(call.func, call.args, call.kwargs)

    # The checkpoint needs a tensor argument to learn the device, and so which autocast state to restore.
    return checkpoint(lambda _: product(), weight.new_empty(0), use_reentrant=False, preserve_rng_state=False)
