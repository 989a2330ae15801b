"""A parameter that shares its memory with a tensor of the user's must keep doing so, which resharding would end.

The memory of an ordinary parameter becomes a mirror of its shards. A sharded one with views keeps its cut.
"""

import gc
import os
import socket
import sys
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_mp._compat.foreign_memory import UNKNOWN, lender_of
from lightning_mp._compat.tensors import has_storage, storage_id, storage_users
from lightning_mp.comm.group import Group
from lightning_mp.params.fsdp.shards import is_fsdp
from lightning_mp.params.reshard import has_views, reshard
from lightning_mp.tensor import mirrors
from lightning_mp.tensor.context import context_of
from lightning_mp.tensor.sharded import ShardedParameter, distrust_version, local_tensor


def holders(parameter: Tensor) -> int:
    """A count that grows with every tensor that shares the parameter's memory."""
    return storage_users(local_tensor(parameter))


def held_elsewhere(
    parameters: Mapping[str, Tensor], module: nn.Module, group: Group, device: torch.device
) -> dict[str, int]:
    """Collective. Finds the ordinary `parameters` whose storage, on any rank, is also used outside the module.

    Returns for each the number of the module's other tensors in that storage, which may be a flat buffer. It is -1
    for memory that is borrowed from an array or a file. No count of tensors shows when that is released, so its mirror
    is to last. The module will run on `device`.
    """
    tensors = (*module.parameters(), *module.buffers()) if parameters else ()
    plain = [each for each in tensors if type(each) in (Tensor, nn.Parameter) and has_storage(each)]
    own = Counter(map(storage_id, plain))

    def find() -> dict[str, bool]:
        lent = _lent_by_the_user(plain)
        found = [(name, p, storage_id(p) in lent) for name, p in parameters.items()]
        return {name: is_lent for name, p, is_lent in found if is_lent or storage_users(p) > own[storage_id(p)] + 1}

    if find():
        gc.collect()
    mine = find(), _files_in_training(module, device, group.rank)
    everyones, files = zip(*group.distinct(mine, "looking for shared memory").values())
    _refuse_common_files([each for found in files for each in found])
    return {
        name: -1 if any(each.get(name) for each in everyones) else own[storage_id(p)] - 1
        for name, p in parameters.items()
        if any(name in each for each in everyones)
    }


def _owners_of(tensor: Tensor) -> list[Any]:
    """The array or buffer whose memory the tensor has borrowed, then the object that this is a view of, and so on."""
    owners = [lender_of(tensor)]
    while (last := owners[-1]) is not None:
        base = last.obj if type(last) is memoryview else getattr(last, "base", None)
        is_own_mapping = isinstance(last, np.memmap) and not isinstance(base, np.ndarray)
        owners.append(None if is_own_mapping else base)
    return owners[:-1]


def _file_of(tensor: Tensor) -> str | None:
    """The file that an edit of the tensor changes, if any."""
    maps = (each for each in _owners_of(tensor) if isinstance(each, np.memmap) and each.mode in ("r+", "w+"))
    file = next((each.filename for each in maps), tensor.untyped_storage().filename)
    return None if file is None else os.path.realpath(file)


def _files_in_training(module: nn.Module, device: torch.device, rank: int) -> list[tuple[str, str, int]]:
    """The host, the path and this rank, for each file that an update of the module's weights would write to."""
    weights = [p for p in module.parameters() if type(p) is nn.Parameter and p.requires_grad and has_storage(p)]
    files = {_file_of(p) for p in weights if p.device == device}
    return [(socket.gethostname(), file, rank) for file in sorted(filter(None, files))]


def _refuse_common_files(files: list[tuple[str, str, int]]) -> None:
    for (_, path), count in Counter(each[:2] for each in files).items():
        if count > 1:
            raise ValueError(
                f"{count} ranks have a trainable weight in the memory-mapped file {path}, so each would apply its "
                "update to the same memory. Make the weight from a `.clone()`, or map the file copy-on-write."
            )


def _is_read_only(owner: Any) -> bool:
    return not owner.flags.writeable if isinstance(owner, np.ndarray) else isinstance(owner, bytes)


def _lent_by_the_user(tensors: Iterable[Tensor]) -> set[int]:
    """The ids of the storages whose memory is borrowed from an object that something else also refers to.

    An array that a loader has made and dropped does not count, and nor does a file that torch has mapped for reading.
    """
    by_storage = {storage_id(each): each for each in tensors}
    chains = {key: _owners_of(each) for key, each in by_storage.items()}
    # The references that are accounted for: each owner's place in a list, and the storage or view that holds it.
    links = {link for key, chain in chains.items() for link in zip([key, *map(id, chain)], map(id, chain))}
    known = Counter(owner for _, owner in links) + Counter(id(each) for chain in chains.values() for each in chain)

    def is_held(chain: list[Any], place: int) -> bool:
        if chain[place] is UNKNOWN:
            return True
        if isinstance(chain[place], Tensor):  # as in `torch.from_numpy(tensor.numpy())`
            return storage_users(chain[place]) > 2
        return sys.getrefcount(chain[place]) - 1 > known[id(chain[place])]

    lent = {key for key, chain in chains.items() if any(is_held(chain, place) for place in range(len(chain)))}
    files = {key for key, each in by_storage.items() if _file_of(each) is not None}
    return {key for key in lent if not _is_read_only(chains[key][0])} | files


def keep_as_mirror(parameter: ShardedParameter, memory: Tensor, neighbours: int) -> None:
    """Makes `memory`, which the parameter had before it was sharded, its mirror. All ranks must call this."""
    distrust_version(parameter.local)
    mirror = mirrors.Mirror(parameter.local, parameter.sharding, parameter.label, memory)
    mirror.open(owns_memory=True, neighbours=neighbours)


def _gradient_is_held(parameter: Tensor) -> bool:
    """Whether anything but the parameter has its gradient, or a view of it. It unsets `.grad` briefly to see."""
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
    """Collective. Names the parameters that on any rank have more holders than `before`, or a gradient that is held."""

    def find() -> list[str]:
        known = {name: p for name, p in parameters.items() if id(p) in before}
        return [name for name, p in known.items() if holders(p) > before[id(p)] or _gradient_is_held(p)]

    if find():
        gc.collect()
    return {name for names in group.distinct(find(), "looking for shared memory").values() for name in names}


def rejoin(parameters: Iterable[nn.Parameter], group: Group) -> Iterator[nn.Parameter]:
    """Collective. Unshards the parameters whose `.data` or `.grad` was set to an ordinary tensor that still lives."""
    assigned = context_of(group).assigned
    sources = [(p, assigned.pop(p)) for p in parameters if p in assigned]
    assigned.clear()
    tensors = [{field: source() for field, source in each.items()} for _, each in sources]
    living = [[field for field, tensor in each.items() if tensor is not None] for each in tensors]
    group = group.of_mesh.mesh().world if any(is_fsdp(p) for p, _ in sources) else group
    everyones = group.distinct(living, "looking for shared memory").values() if sources else []
    for (parameter, _), found, *fields in zip(sources, tensors, *everyones):
        common = sorted(set(fields[0]).intersection(*fields))
        if common and isinstance(parameter, ShardedParameter):
            reshard(parameter, None)
            for field in common:
                if (value := getattr(parameter, field)) is not None:
                    setattr(parameter, field, found[field].copy_(value))  # type: ignore[union-attr]
            yield parameter
