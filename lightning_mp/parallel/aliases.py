"""A parameter that shares its memory with a tensor of the user's must keep doing so, which resharding would end.

The memory of an ordinary parameter becomes a mirror of its shards. One that has views of its shard keeps its cut.
"""

import gc
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from lightning_mp._compat.tensors import has_storage, storage_id, storage_users
from lightning_mp.comm.group import Group
from lightning_mp.parallel.reshard import has_views, reshard
from lightning_mp.tensor import mirrors
from lightning_mp.tensor.context import context_of
from lightning_mp.tensor.divided.shares import is_divided
from lightning_mp.tensor.sharded import ShardedParameter, distrust_version, local_tensor


def holders(parameter: Tensor) -> int:
    """A count that grows with every tensor that shares the parameter's memory."""
    return storage_users(local_tensor(parameter))


def held_elsewhere(parameters: Mapping[str, Tensor], module: nn.Module, group: Group) -> dict[str, int]:
    """Collective. Finds the ordinary `parameters` whose storage, on any rank, is also used outside the module.

    Returns for each the number of the module's other tensors in that storage, which may be a flat buffer.
    """
    tensors = (*module.parameters(), *module.buffers()) if parameters else ()
    own = Counter(storage_id(each) for each in tensors if type(each) in (Tensor, nn.Parameter) and has_storage(each))

    def find() -> list[str]:
        return [name for name, p in parameters.items() if storage_users(p) > own[storage_id(p)] + 1]

    if find():
        gc.collect()
    names = {name for each in group.distinct(find(), "looking for shared memory").values() for name in each}
    return {name: own[storage_id(p)] - 1 for name, p in parameters.items() if name in names}


def keep_as_mirror(parameter: ShardedParameter, memory: Tensor, neighbours: int) -> None:
    """All ranks must do so. `memory` is what the parameter had before it was sharded."""
    distrust_version(parameter.local)
    mirror = mirrors.Mirror(parameter.local, parameter.sharding, parameter.label, memory)
    mirror.open(owns_memory=True, neighbours=neighbours)


def _gradient_is_held(parameter: Tensor) -> bool:
    """Whether anything but the parameter has its gradient, or a view of it. The parameter lets go for a moment."""
    local = local_tensor(parameter)
    if local.grad is None or local.grad.requires_grad or local.grad.layout != torch.strided:
        return False
    memory, own, shown = local.grad.data, weakref.ref(local.grad), weakref.ref(parameter.grad)
    local.grad = None
    vars(parameter).pop("last_grad", None)
    is_held = has_views(memory)
    local.grad = memory if own() is None else own()
    if isinstance(parameter, ShardedParameter):
        parameter.last_grad = shown()
    return is_held


def newly_shared(parameters: Mapping[str, Tensor], before: Mapping[int, int], group: Group) -> set[str]:
    """Collective. The names of those that have more holders than `before`, or whose gradient is held, on any rank."""

    def find() -> list[str]:
        known = {name: p for name, p in parameters.items() if id(p) in before}
        return [name for name, p in known.items() if holders(p) > before[id(p)] or _gradient_is_held(p)]

    if find():
        gc.collect()
    return {name for names in group.distinct(find(), "looking for shared memory").values() for name in names}


def rejoin(parameters: Iterable[nn.Parameter], group: Group) -> Iterator[nn.Parameter]:
    """Collective. Makes whole those whose `.data` or `.grad` was set to an ordinary tensor that still lives."""
    assigned = context_of(group).assigned
    sources = [(p, assigned.pop(p)) for p in parameters if p in assigned]
    assigned.clear()
    tensors = [{field: source() for field, source in each.items()} for _, each in sources]
    living = [[field for field, tensor in each.items() if tensor is not None] for each in tensors]
    group = group.of_mesh.mesh().world if any(is_divided(p) for p, _ in sources) else group
    everyones = group.distinct(living, "looking for shared memory").values() if sources else []
    for (parameter, _), found, *fields in zip(sources, tensors, *everyones):
        common = sorted(set(fields[0]).intersection(*fields))
        if common and isinstance(parameter, ShardedParameter):
            reshard(parameter, None)
            for field in common:
                if (value := getattr(parameter, field)) is not None:
                    setattr(parameter, field, found[field].copy_(value))  # type: ignore[union-attr]
            yield parameter
