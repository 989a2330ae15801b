"""Decides what becomes of a call on a divided tensor: it works on the shares, or on what this replica has gathered."""

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lightning_mp._compat.dispatch import in_forward_ad, in_transform
from lightning_mp._compat.tensors import is_alias
from lightning_mp.params.fsdp import uses
from lightning_mp.params.fsdp.schedule import Kind
from lightning_mp.params.fsdp.shards import is_fsdp, is_replicas_own, state_of
from lightning_mp.tensor.calls import AUTOGRAD, changes_nothing, differentiate, edited_by, uses_values
from lightning_mp.tensor.containers import map_tensors, tensors_in
from lightning_mp.tensor.fallback import name_of, on_whole
from lightning_mp.tensor.geometry import root_of
from lightning_mp.tensor.products import autocast_dtype
from lightning_mp.tensor.redistribute import tracked
from lightning_mp.tensor.rules import pointwise, shapes
from lightning_mp.tensor.sharded import Proxy, WholeView, full_tensor
from lightning_mp.tensor.steps import describe, functions

if TYPE_CHECKING:
    from lightning_mp.params.fsdp.state import FSDPState

# Autocast narrows their operands on every device, so the shares are narrowed before they travel.
PRODUCTS = frozenset(functions("linear addmm matmul __matmul__ mm bmm conv1d conv2d conv3d"))
# They edit and view no operand, which of a function without a rule is not known otherwise.
_LAYERS = PRODUCTS | frozenset(
    functions("""
        conv_transpose1d conv_transpose2d conv_transpose3d bilinear group_norm layer_norm rms_norm prelu
        lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell _grouped_mm _weight_norm
    """)
)


_SCALINGS = ("mul", "imul", "div", "itruediv", "zero")
_LATER = "Do that in `on_before_optimizer_step`, or in a hook from the weight's `register_hook`."


def run(func: Callable, args: tuple, kwargs: dict, tensors: list[Tensor], on_shares: Callable[[], Any]) -> Any:
    """Some of the call's `tensors` are divided. `on_shares` makes the call as for any sharded tensor."""
    divided: list[Any] = list(filter(is_fsdp, tensors))
    division = state_of(divided[0])
    if func in _LAYERS:
        return on_gathered(func, args, kwargs)
    if func in AUTOGRAD:
        return differentiate(_if_divided(uses.in_graph), _if_divided(full_tensor), func, args, kwargs)
    for tensor in divided:
        division.graph.note(tensor)
    if not uses_values(func, args):
        return on_shares()
    if func in pointwise.CASTS and func is not Tensor.clone and changes_nothing(func, args, kwargs):
        return args[0]
    edited = edited_by(func, args, kwargs)
    if early := [each for each in divided if division.is_accumulating(each)]:
        _check_early_use(func, early[0].label, any(map(division.is_accumulating, edited)))
    if targets := list(filter(is_fsdp, edited)):
        division.before_edit(targets, (args, kwargs), f"{name_of(func)} of")
        with division.agreed():
            return on_shares()
    is_tracked = any(map(tracked, tensors))
    if any(map(is_replicas_own, tensors)):
        return on_gathered(func, args, kwargs)  # that one is this replica's own, and no gate has compared its values
    if not is_tracked and not division.is_own:
        return on_shares()
    if func in shapes.MAY_VIEW and len(tensors) == 1:
        result = on_shares()
        if all(is_alias(each.local, divided[0].local) for each in tensors_in(result) if is_fsdp(each)):  # type: ignore[attr-defined]
            return result
    elif not is_tracked and _is_common(division, func, (args, kwargs), divided):
        with division.agreed():
            return on_shares()
    return on_gathered(func, args, kwargs)


def _check_early_use(func: Callable, label: str, is_edit: bool) -> None:
    """Only scaling gives the same before the replicas' gradients are averaged and after."""
    cause = "With shard_weights=True it is the replicas' mean from the first backward pass on, and not each one's own."
    if not is_edit:
        warnings.warn(f"A gradient is read while it accumulates. {cause} {_LATER}", stacklevel=1)
    elif name_of(func).strip("_").removeprefix("foreach_") not in _SCALINGS:
        raise RuntimeError(f"{name_of(func)} edits {label} while that accumulates. {cause} {_LATER}")


def _is_common(division: "FSDPState", func: Callable, operands: Any, divided: list[Any]) -> bool:
    """Whether all replicas make this call. For a step's uses of weights nobody asks, since they seldom do."""
    if division.gate is not None:
        return False
    with torch.no_grad():
        transfers = [division.transfer_of(root_of(each)) if division.exchange.is_serving else None for each in divided]
    if all(each is not None and each.kind == Kind.WEIGHT for each in transfers):
        return False
    return division.all_do(f"{name_of(func)} of {divided[0].label}", operands, may_go_on=None not in transfers)


def _if_divided(function: Callable) -> Callable[[Tensor], Tensor]:
    return lambda tensor: function(tensor) if is_fsdp(tensor) else tensor


def on_gathered(func: Callable, args: tuple, kwargs: dict) -> Any:
    """The call as it would be without `shard_weights`. It edits no divided tensor that it knows of."""
    if in_transform() or in_forward_ad() or (func not in _LAYERS and describe(func, args, kwargs) is None):
        return on_whole(func, args, kwargs)
    with uses.Gathering() as gathering:
        given: dict[int, tuple[Tensor, Tensor]] = {}

        def use(tensor: Any) -> Tensor:
            if not is_fsdp(tensor):
                return tensor
            if isinstance(tensor, WholeView):
                return full_tensor(tensor, name_of(func))
            value = gathering.use(tensor, narrowed_dtype(tensor) if func in PRODUCTS else None)
            given[id(value)] = value, tensor
            return value

        whole_args, whole_kwargs = map_tensors(use, (args, kwargs))
        result = func(*whole_args, **whole_kwargs)
        if id(result) in given:
            return given[id(result)][1]
        if func in _LAYERS or not any(gathering.source_of(_memory_of(each)) for each in tensors_in(result)):
            return result
    return on_whole(func, args, kwargs)  # it is a view, and an edit of that must reach the shares


def narrowed_dtype(operand: Tensor) -> torch.dtype | None:
    """That of autocast, for an operand of a product."""
    return autocast_dtype(operand) if operand.dtype == torch.float32 else None


def _memory_of(tensor: Tensor) -> Tensor:
    return tensor.local if isinstance(tensor, Proxy) else tensor
