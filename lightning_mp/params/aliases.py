"""Keeps a parameter aliased with the user's tensors and arrays that share its memory, which resharding would end.

The memory of an unsharded parameter becomes a mirror of its shards. A sharded parameter that has views keeps its cut.
"""

import gc
import socket
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from lightning_mp._compat.foreign_memory import MappedFile, is_borrowed, mapped_files
from lightning_mp._compat.tensors import has_storage, storage_id, storage_users
from lightning_mp.comm.group import Group
from lightning_mp.params.placement import is_data_sharded
from lightning_mp.params.reshard import has_views, reshard
from lightning_mp.tensor import mirrors
from lightning_mp.tensor.context import context_of
from lightning_mp.tensor.sharded import ShardedParameter, distrust_version, local_tensor

_TAG = "looking for shared memory"


def holders(parameter: Tensor) -> int:
    """Returns a count that grows with every tensor that shares the parameter's memory."""
    return storage_users(local_tensor(parameter))


def held_elsewhere(
    parameters: Mapping[str, Tensor], module: nn.Module, group: Group, device: torch.device
) -> dict[str, int]:
    """Finds the unsharded `parameters` whose storage is also used outside the module, on any rank. It is collective.

    Returns for each the number of the module's other tensors in that storage, which may be a flat buffer. The number
    is -1 for memory that is borrowed from an array or a file. No count of tensors shows when the user releases such
    memory, so its mirror lasts for the whole run. The module will run on `device`.
    """
    tensors = [each for each in (*module.parameters(), *module.buffers()) if _is_plain(each)]
    own_users, borrowed = Counter(map(storage_id, tensors)), _borrowed_storages(tensors, device)

    def find() -> dict[str, bool]:
        """Maps the names of the parameters that are held elsewhere to whether their memory is borrowed."""
        return {
            name: storage_id(p) in borrowed
            for name, p in parameters.items()
            if storage_id(p) in borrowed or storage_users(p) > own_users[storage_id(p)] + 1
        }

    if not all(find().values()):  # the other user may be garbage
        gc.collect()
    trained = [borrowed.get(storage_id(each)) for each in tensors if each.requires_grad]
    paths = sorted({file.path for file in trained if file is not None and file.writes_through})
    mine = find(), [(socket.gethostname(), path, group.rank) for path in paths]
    held, files = zip(*group.distinct(mine, _TAG).values())
    _reject_common_files([each for of_rank in files for each in of_rank])
    return {
        name: -1 if any(each.get(name) for each in held) else own_users[storage_id(p)] - 1
        for name, p in parameters.items()
        if any(name in each for each in held)
    }


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and has_storage(tensor)


def _borrowed_storages(tensors: Iterable[Tensor], device: torch.device) -> dict[int, MappedFile | None]:
    """Maps the ids of the borrowed storages on `device` to their files, if any. Mapped checkpoints are left out."""
    borrowers = [each for each in tensors if each.device == device and is_borrowed(each)]
    files, found = mapped_files() if borrowers else [], {}
    for tensor in borrowers:
        address = tensor.untyped_storage().data_ptr()
        file = next((each for each in files if address in each.addresses), None)
        if file is None or not file.is_only_read:
            found[storage_id(tensor)] = file
    return found


def _reject_common_files(files: list[tuple[str, str, int]]) -> None:
    """Raises if several ranks of a host would write their updates to one file. Each entry is (host, path, rank)."""
    for (_, path), count in Counter(each[:2] for each in files).items():
        if count > 1:
            raise ValueError(
                f"{count} ranks have a trainable weight in the memory-mapped file {path}, so each would apply its "
                "update to the same memory. Make the weight from a `.clone()`, or map the file copy-on-write."
            )


def keep_as_mirror(parameter: ShardedParameter, memory: Tensor, neighbours: int) -> None:
    """Turns `memory`, which the parameter had before it was sharded, into its mirror. All ranks must call it."""
    distrust_version(parameter.local)
    mirror = mirrors.Mirror(parameter.local, parameter.sharding, parameter.label, memory)
    mirror.open(owns_memory=True, neighbours=neighbours)


def _gradient_is_held(parameter: Tensor) -> bool:
    """Returns whether anything else refers to the gradient or to a view of it, by briefly unsetting `.grad`."""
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
    """Names the parameters that on any rank have more holders than `before`, or a held gradient. It is collective."""

    def find() -> list[str]:
        known = {name: p for name, p in parameters.items() if id(p) in before}
        return [name for name, p in known.items() if holders(p) > before[id(p)] or _gradient_is_held(p)]

    if find():
        gc.collect()
    return {name for names in group.distinct(find(), _TAG).values() for name in names}


def rejoin(parameters: Iterable[nn.Parameter], group: Group) -> Iterator[nn.Parameter]:
    """Unshards and yields the parameters whose `.data` or `.grad` was set to a plain tensor that is still alive.

    They then share that tensor's memory, as they would on one device. It is collective.
    """
    assigned = context_of(group).assigned
    sources = [(p, assigned.pop(p)) for p in parameters if p in assigned]
    assigned.clear()
    tensors = [{field: source() for field, source in each.items()} for _, each in sources]
    living = [[field for field, tensor in each.items() if tensor is not None] for each in tensors]
    group = group.of_mesh.mesh().world if any(is_data_sharded(p) for p, _ in sources) else group
    of_all_ranks = group.distinct(living, _TAG).values() if sources else []
    for (parameter, _), found, *fields in zip(sources, tensors, *of_all_ranks):
        common = sorted(set(fields[0]).intersection(*fields))
        if common and isinstance(parameter, ShardedParameter):
            reshard(parameter, None)
            for field in common:
                if (value := getattr(parameter, field)) is not None:
                    setattr(parameter, field, found[field].copy_(value))  # type: ignore[union-attr]
            yield parameter
