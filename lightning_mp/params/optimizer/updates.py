"""Speeds up torch's elementwise optimizers, through the lists of parameters, gradients and state that they work on."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim.adam import adam

from lightning_mp._compat.dynamo import in_compiled_function
from lightning_mp._compat.optimizers import list_group
from lightning_mp.tensor.sharded import ShardedParameter, ShardedTensor, local_tensor, sharding_of

# Their `step` asks `_init_group` for lists of parameters, gradients and state, and treats each parameter on its own.
ELEMENTWISE = (
    *(optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.ASGD, optim.Rprop),
)

# An update makes about ten passes over its tensors. Pieces of this many elements stay in a CPU's cache between the
# passes, and need no temporaries of a weight's size. The result is bitwise the same.
PIECE = 1 << 17

_ADAMS_PASSED_ON = ("amsgrad", "lr", "weight_decay", "eps", "maximize", "decoupled_weight_decay")
_ADAMS_KNOWN = {*_ADAMS_PASSED_ON, "betas", "fused", "foreach", "capturable", "differentiable"}


def list_shards(optimizer: optim.Optimizer, group: dict, lists: Sequence[list[Tensor]], named: dict) -> Any:
    """Fills the lists as torch does, but with local shards for sharded tensors. The first list has the parameters."""
    states, local_states = optimizer.state, _local_states(optimizer.state, group["params"])
    if local_states is not None:  # In this fast path, torch never sees a sharded tensor.
        optimizer.state = local_states  # type: ignore[assignment]
        try:
            return list_group(optimizer, {**group, "params": list(local_states)}, *lists, **named)
        finally:
            optimizer.state = states
    result, full = list_group(optimizer, group, *lists, **named), [each for each in lists if each]
    _refill(full, [_as_shards(items) for items in zip(*full, strict=True)])
    return result


def _as_shards(items: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    sharding = sharding_of(items[0])
    are_sharded_alike = sharding and all(sharding_of(item) == sharding or item.ndim == 0 for item in items)
    return tuple(map(local_tensor, items)) if are_sharded_alike else items


def _local_states(states: Any, parameters: Sequence[Any]) -> dict[Tensor, dict] | None:
    """Maps each local shard that has a gradient to its local state. Returns None if the fast path does not apply."""
    found: dict[Tensor, dict] = {}
    for parameter in parameters:
        is_sharded = type(parameter) is ShardedParameter
        if is_sharded and (parameter.own_grad is not None or parameter.sparse_grad is not None):
            return None
        if is_sharded and parameter.context.mirrors:
            return None
        local = parameter.local if is_sharded else parameter
        if (grad := local.grad) is None:
            continue
        state = states.get(parameter)
        if not state or type(grad) is not Tensor or local in found:
            return None
        found[local] = own = dict(state) if is_sharded else state
        for name, value in state.items() if is_sharded else ():
            if type(value) is ShardedTensor and value.sharding == parameter.sharding:
                own[name] = value.local
            elif isinstance(value, Tensor) and value.ndim:
                return None
    return found


def prepare(optimizer: optim.Optimizer, group: dict, lists: Sequence[list[Tensor]]) -> None:
    """Speeds up an update on a CPU. It runs fused Adam itself and empties the lists, or splits large tensors."""
    if group.get("fused") or in_compiled_function():
        return
    full = [each for each in lists if each]
    rows = list(zip(*full, strict=True))
    precise = (t.dtype in (torch.float32, torch.float64) and _is_flat(t) for items in rows for t in items)
    if leaves_kernel_open(optimizer, group) and all(precise):  # In these dtypes, only the last bits can change.
        _refill(full, rows)
        _fused_adam(group, lists)
        rows = []
    else:
        rows = [piece for items in rows for piece in _pieces(items)]
    _refill(full, rows)


def _refill(lists: Sequence[list[Tensor]], rows: list[tuple[Tensor, ...]]) -> None:
    for index, each in enumerate(lists):
        each[:] = [items[index] for items in rows]


def counts_on_device(group: dict) -> bool:
    """Returns whether torch keeps the group's step counters on the parameters' device, and not on the host."""
    return bool(group.get("capturable") or group.get("fused"))


def leaves_kernel_open(optimizer: optim.Optimizer, group: dict) -> bool:
    """Returns whether the optimizer is an Adam for which the user has chosen no kernel."""
    if type(optimizer) not in (optim.Adam, optim.AdamW) or (group["fused"], group["foreach"]) != (None, None):
        return False
    if not _ADAMS_KNOWN.issuperset(optimizer.defaults):  # `_fused_adam` would drop an option of a later torch.
        return False
    return not group["capturable"] and not any(isinstance(n, Tensor) for n in (group["lr"], *group["betas"]))


def _fused_adam(group: dict, lists: Sequence[Any]) -> None:
    """Runs torch's single-pass kernel, which torch does not choose by default on a CPU."""
    beta1, beta2 = group["betas"]
    adam(*lists, fused=True, beta1=beta1, beta2=beta2, **{name: group[name] for name in _ADAMS_PASSED_ON})  # type: ignore[misc]
    torch.autograd.graph.increment_version(lists[0])


def _pieces(items: tuple[Tensor, ...]) -> list[tuple[Tensor, ...]]:
    size = PIECE * torch.get_num_threads()
    if items[0].numel() < 2 * size or not all(map(_is_flat, items)):
        return [items]
    count = -(-items[0].numel() // size)
    # Each piece advances a counter such as `step`, so only the first gets the real one.
    columns = [t.view(-1).split(size) if t.ndim else [t, *(t.clone() for _ in range(count - 1))] for t in items]
    return list(zip(*columns, strict=True))


def _is_flat(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, torch.nn.Parameter)
    return plain and tensor.is_cpu and tensor.layout == torch.strided and tensor.is_contiguous()
