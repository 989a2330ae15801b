"""Decides whether a call on FSDP-sharded tensors runs on their local shards, or all-gathers them first."""

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lightning_mp._compat.dispatch import in_forward_ad, in_transform
from lightning_mp._compat.tensors import is_alias
from lightning_mp.params.fsdp import uses
from lightning_mp.params.fsdp.access import state_of
from lightning_mp.params.fsdp.schedule import Kind
from lightning_mp.params.placement import is_data_sharded, is_tensor_parallel_only
from lightning_mp.tensor.calls import AUTOGRAD, changes_nothing, differentiate, edited_by, uses_values
from lightning_mp.tensor.containers import map_tensors, tensors_in
from lightning_mp.tensor.descriptions import describe, functions
from lightning_mp.tensor.fallback import name_of, run_gathered
from lightning_mp.tensor.geometry import root_of
from lightning_mp.tensor.redistribute import tracked
from lightning_mp.tensor.rules import pointwise, shapes
from lightning_mp.tensor.sharded import Proxy, ShardedTensor, full_tensor

if TYPE_CHECKING:
    from lightning_mp.params.fsdp.state import FSDPState

# Autocast casts the operands of these on every device, so the local shards are cast before the all-gather.
PRODUCTS = frozenset(functions("linear addmm matmul __matmul__ mm bmm conv1d conv2d conv3d"))
# These are known to neither edit an operand nor return a view of one, even where they have no rule.
_LAYERS = PRODUCTS | frozenset(
    functions("""
        conv_transpose1d conv_transpose2d conv_transpose3d bilinear group_norm layer_norm rms_norm prelu
        lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell _grouped_mm _weight_norm
    """)
)

_SCALINGS = ("mul", "imul", "div", "itruediv", "zero")
_ADVICE = "Do that in `on_before_optimizer_step`, or in a hook from the weight's `register_hook`."


def run(func: Callable, args: tuple, kwargs: dict, tensors: list[Tensor], on_shards: Callable[[], Any]) -> Any:
    """Runs a call among whose `tensors` some are FSDP-sharded. `on_shards()` runs it on the local shards."""
    sharded: list[Any] = list(filter(is_data_sharded, tensors))
    fsdp = state_of(sharded[0])
    if func in _LAYERS:
        return _on_gathered(func, args, kwargs)
    if func in AUTOGRAD:
        return differentiate(_if_fsdp(uses.in_graph), _if_fsdp(full_tensor), func, args, kwargs)
    for tensor in sharded:
        fsdp.leaves.note(tensor)
    if not uses_values(func, args):
        return on_shards()
    if func in pointwise.CASTS and func is not Tensor.clone and changes_nothing(func, args, kwargs):
        return args[0]
    edited = edited_by(func, args, kwargs)
    if early := [each for each in sharded if fsdp.is_accumulating(each)]:
        _check_early_use(func, early[0].label, any(map(fsdp.is_accumulating, edited)))
    if targets := list(filter(is_data_sharded, edited)):
        fsdp.before_edit(targets, (args, kwargs), f"{name_of(func)} of")
        with fsdp.in_lockstep():
            return on_shards()
    is_tracked = any(map(tracked, tensors))
    if any(map(is_tensor_parallel_only, tensors)):
        return _on_gathered(func, args, kwargs)  # That operand may differ between replicas, and nothing compares it.
    if not is_tracked and not fsdp.may_diverge:
        return on_shards()
    if func in shapes.MAY_VIEW and len(tensors) == 1:
        result = on_shards()
        if all(is_alias(each.local, sharded[0].local) for each in tensors_in(result) if is_data_sharded(each)):  # type: ignore[attr-defined]
            return result
    elif not is_tracked and _is_common(fsdp, func, (args, kwargs), sharded):
        with fsdp.in_lockstep():
            return on_shards()
    return _on_gathered(func, args, kwargs)


def _check_early_use(func: Callable, label: str, is_edit: bool) -> None:
    """Checks a use of a gradient that is still accumulating. Only scaling commutes with averaging over replicas."""
    cause = "With shard_weights=True it is the replicas' mean from the first backward pass on, and not each one's own."
    if not is_edit:
        warnings.warn(f"A gradient is read while it accumulates. {cause} {_ADVICE}", stacklevel=1)
    elif name_of(func).strip("_").removeprefix("foreach_") not in _SCALINGS:
        raise RuntimeError(f"{name_of(func)} edits {label} while that accumulates. {cause} {_ADVICE}")


def _is_common(fsdp: "FSDPState", func: Callable, operands: Any, sharded: list[Any]) -> bool:
    """Returns whether all replicas make this call. Calls on weights in a step seldom are common, so it does not ask."""
    if fsdp.others is not None:
        return False
    with torch.no_grad():
        is_in_step = fsdp.scheduler.is_in_step
        transfers = [fsdp.weights.transfer_of(root_of(each)) if is_in_step else None for each in sharded]
    if all(each is not None and each.kind == Kind.WEIGHT for each in transfers):
        return False
    return fsdp.all_replicas_call(f"{name_of(func)} of {sharded[0].label}", operands, may_go_on=None not in transfers)


def _if_fsdp(function: Callable) -> Callable[[Tensor], Tensor]:
    return lambda tensor: function(tensor) if is_data_sharded(tensor) else tensor


def _on_gathered(func: Callable, args: tuple, kwargs: dict) -> Any:
    """Runs the call as it would run without FSDP. The call must not be known to edit an FSDP-sharded tensor."""
    if in_transform() or in_forward_ad() or (func not in _LAYERS and describe(func, args, kwargs) is None):
        return run_gathered(func, args, kwargs)
    with uses.Gathering() as gathering:
        originals: dict[int, tuple[Tensor, Tensor]] = {}  # each gathered operand and its source, by the former's id

        def use(tensor: Tensor) -> Tensor:
            value = gathering.use(tensor, autocast=func in PRODUCTS)
            if value is not tensor and isinstance(tensor, ShardedTensor):
                originals[id(value)] = value, tensor
            return value

        gathered_args, gathered_kwargs = map_tensors(use, (args, kwargs))
        result = func(*gathered_args, **gathered_kwargs)
        if id(result) in originals:
            return originals[id(result)][1]
        if func in _LAYERS or not any(gathering.has_memory_of(_memory_of(each)) for each in tensors_in(result)):
            return result
    return run_gathered(func, args, kwargs)  # The result is a view, and an edit of it must reach the local shards.


def _memory_of(tensor: Tensor) -> Tensor:
    return tensor.local if isinstance(tensor, Proxy) else tensor
