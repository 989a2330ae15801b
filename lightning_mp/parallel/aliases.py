"""A parameter that shares its memory with a tensor of the user's must keep doing so, which a new cut would end."""

import gc
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from lightning_mp.comm.group import Group
from lightning_mp.parallel.reshard import reshard
from lightning_mp.tensor import mirrors
from lightning_mp.tensor.sharded import ShardedParameter, assigned, local_tensor


def holders(parameter: Tensor) -> int:
    """A count that grows with every tensor that shares the parameter's memory."""
    local = local_tensor(parameter)
    held = sum(mirror.is_held() for mirror in mirrors.of(local))
    return torch._C._storage_Use_Count(local.untyped_storage()._cdata) + held


def newly_shared(parameters: Mapping[str, Tensor], before: Mapping[int, int], group: Group) -> set[str]:
    """Collective. The names of those that have more holders than `before`, on any rank."""

    def find() -> list[str]:
        return [name for name, p in parameters.items() if id(p) in before and holders(p) > before[id(p)]]

    if find():
        gc.collect()
    return {name for names in group.gather_objects(find(), "looking for shared memory") for name in names}


def rejoin(parameters: Iterable[nn.Parameter], group: Group) -> Iterator[nn.Parameter]:
    """Collective. Makes whole those whose `.data` or `.grad` was set to an ordinary tensor that still lives."""
    sources = [(p, assigned.pop(p)) for p in parameters if p in assigned]
    assigned.clear()
    tensors = [{field: source() for field, source in each.items()} for _, each in sources]
    living = [[field for field, tensor in each.items() if tensor is not None] for each in tensors]
    everyones = group.gather_objects(living, "looking for shared memory") if sources else []
    for (parameter, _), found, *fields in zip(sources, tensors, *everyones):
        common = sorted(set(fields[0]).intersection(*fields))
        if common and isinstance(parameter, ShardedParameter):
            reshard(parameter, None)
            for field in common:
                if (value := getattr(parameter, field)) is not None:
                    setattr(parameter, field, found[field].copy_(value))  # type: ignore[union-attr]
            yield parameter
