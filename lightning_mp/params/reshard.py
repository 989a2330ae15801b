"""Shards, reshards and unshards tensors in place, so that ties, optimizers and hooks keep pointing at them."""

import gc
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_mp._compat.tensors import has_storage, storage_id, storage_users
from lightning_mp.comm.group import Group
from lightning_mp.params.placement import is_data_sharded
from lightning_mp.params.weight_store import store_of
from lightning_mp.tensor import heap, mirrors
from lightning_mp.tensor.context import find_context
from lightning_mp.tensor.geometry import Geometry, blank_like, kind_of, root_of
from lightning_mp.tensor.parameters import replace
from lightning_mp.tensor.placement import Shard
from lightning_mp.tensor.sharded import (
    ReplicatedView,
    ShardedParameter,
    ShardedTensor,
    distrust_version,
    full_tensor,
    local_tensor,
    own_part,
    reinterpret,
    sharding_of,
    wrap,
)
from lightning_mp.tensor.swap import become

_LARGE_BYTES = 1 << 20


def resharded(tensor: Tensor, sharding: Shard | None, device: torch.device | None = None) -> Tensor:
    """Returns the same values, detached, and sharded as `sharding` says. With None, or if sparse, they are full."""
    if sharding is not None and not tensor.is_sparse:
        label = tensor.label if isinstance(tensor, ShardedTensor) else ShardedTensor.label
        return wrap(_new_shard(tensor, sharding).detach().to(device), sharding, label=label)
    return full_tensor(tensor, "unsharding it").detach().to(device)


def _new_shard(tensor: Tensor, sharding: Shard) -> Tensor:
    """Returns the new local shard. A large stack of matrices is resharded one matrix at a time, to save memory."""
    old = sharding_of(tensor)
    is_stack = tensor.ndim == 3 and tensor.nbytes > _LARGE_BYTES * max(len(tensor), 1) and not is_data_sharded(tensor)
    if not is_stack or old is None or old == sharding or 0 in (old.axis, sharding.axis):
        return own_part(tensor, sharding)
    local = local_tensor(tensor).new_empty(sharding.shape_of(tensor.shape, sharding.group.rank))
    for target, matrix in zip(local.split(1), local_tensor(tensor).detach().split(1)):
        target.copy_(own_part(wrap(matrix, old, label=tensor.label), sharding))  # type: ignore[attr-defined]
    return local


@torch.inference_mode(False)
@torch.no_grad()
def reshard(tensor: Tensor, sharding: Shard | None, device: torch.device | None = None) -> None:
    """Changes the sharding of a tensor and its gradient in place. Collective if the tensor is sharded now."""
    if sharding_of(tensor) == sharding and not isinstance(tensor, ReplicatedView):
        return
    old, value = sharding_of(tensor), resharded(tensor, sharding, device)
    is_view = not isinstance(tensor, ShardedParameter) and getattr(tensor, "lineage", None) is not None
    found = () if old is None or is_view else mirrors.of(local_tensor(tensor))
    for mirror in [each for each in found if old and each.is_lasting_copy_of(tensor.shape, old)]:
        if isinstance(value, ShardedTensor):
            mirror.move(value.local, value.sharding)
            distrust_version(value.local)
        else:
            value = _in_memory_of(mirror, value)
    if not isinstance(tensor, nn.Parameter):
        become(tensor, value)
        return
    grad = None if tensor.grad is None else resharded(tensor.grad, sharding, device)
    replace(tensor, value)
    tensor.grad = grad


def _in_memory_of(mirror: mirrors.Mirror, value: Tensor) -> Tensor:
    """Moves an unsharded tensor into its mirror's memory, so that whoever holds that memory still sees its values."""
    mirror.close()
    memory = mirrors.Alias(mirror.value)()
    if memory is None or memory.device != value.device or not mirror.is_held():
        return value
    return memory if torch.equal(memory, value) else memory.copy_(value)  # A frozen weight's file may be read-only.


def reshard_with_copies(parameter: nn.Parameter, sharding: Shard | None, label: str, gathers_output: bool) -> None:
    """Reshards a parameter and its deep copies alike, so that a moving average of it needs no collective."""
    group = getattr(sharding_of(parameter), "group", None)
    refs = getattr(parameter, "copies", ())
    copies = [ref() for ref in refs]
    if copies and group is not None:  # A copy may have been made, collected or unsharded on some ranks only.
        may_follow = [isinstance(copy, ShardedParameter) and not has_views(copy) for copy in copies]
        alive = group.distinct(may_follow, f"the copies of {label}").values()
        copies = [t for i, t in enumerate(copies) if all(len(a) == len(copies) and a[i] for a in alive)]
    for each in (parameter, *copies):
        reshard(each, sharding)
        if isinstance(each, ShardedParameter):
            each.label, each.gathers_output = label, gathers_output
    if isinstance(parameter, ShardedParameter):
        parameter.copies = refs


def is_sharded(module: nn.Module) -> bool:
    return any(isinstance(parameter, ShardedTensor) for parameter in module.parameters())


def has_views(tensor: Tensor) -> bool:
    """Returns whether another tensor uses its memory. The tensor and the storage's Python object are two users."""
    return storage_users(local_tensor(tensor)) > 2


def unshard(owned: Iterable[Tensor], group: Group, spared: set[int], take_own: Callable[[list[Any]], None]) -> None:
    """Unshards `owned` onto the CPU, and every other sharded tensor that all ranks hold, such as a copy or an output.

    Tensors whose ids are in `spared` stay sharded. `take_own` is given those that only some ranks hold.
    """
    owned, cpu, context = list(owned), torch.device("cpu"), find_context(group)
    spared = spared | set(map(id, owned))
    for tensor in owned:
        vars(tensor).pop("last_grad", None)

    def is_of_groups(tensor: Tensor) -> bool:
        return _sharding(tensor).group is group or is_data_sharded(tensor)

    def others() -> list[Any]:
        live: Iterable[Any] = [] if context is None else context.live
        return [t for t in live if id(t) not in spared and _sharding(t) and is_of_groups(t)]

    if others():
        gc.collect()
    views = _views_by_weight(others(), owned)
    spared |= {id(view) for each in views.values() for view in each}
    found = others()
    keys = [_key(tensor) for tensor in found]
    tag, mine = "finding the sharded tensors that remain", Counter(sorted(keys))
    in_replica = group.distinct(mine, tag).values()
    everywhere = group.of_mesh.mesh().world.distinct(mine, tag).values() if store_of(context).spans_replicas else []
    common = [
        tensor
        for tensor, key in zip(found, keys)
        if all(count[key] == mine[key] for count in (everywhere if is_data_sharded(tensor) else in_replica))
    ]
    shared = set(map(id, common))
    take_own([tensor for tensor in found if id(tensor) not in shared])
    for tensor in sorted(common, key=lambda t: (not isinstance(t, ReplicatedView), _key(t))):
        reshard(tensor, None)
    for tensor in owned:
        is_large = isinstance(tensor, ShardedTensor) and tensor.nbytes > _LARGE_BYTES
        replays = [(view, _replay_of(view)) for view in views.pop(id(tensor), ())]
        reshard(tensor, None, cpu)
        for view, find in replays:
            become(view, find(tensor))
        if is_large:  # A full tensor does not fit into the gaps that the freed shards leave in the heap.
            heap.release()


def _views_by_weight(tensors: Iterable[Any], owned: Iterable[Tensor]) -> dict[int, list[Any]]:
    """Maps each CPU weight's id to its views among `tensors`. Leaving a GPU breaks views on one device too."""

    def memory_of(root: ShardedTensor) -> tuple:
        return storage_id(root.local), mirrors.key_of(root.local, root.sharding)

    weights = {memory_of(p): id(p) for p in owned if isinstance(p, ShardedParameter) and p.local.is_cpu}
    views = defaultdict(list)
    for tensor in tensors:
        is_detached = not tensor.requires_grad and not isinstance(tensor, nn.Parameter) and has_storage(tensor.local)
        if is_detached and (weight := weights.get(memory_of(root_of(tensor)))) is not None:
            views[weight].append(tensor)
    return views


def _replay_of(view: ShardedTensor | ReplicatedView) -> Callable[[Tensor], Tensor]:
    """Returns a function that takes the same view of the weight, once that is unsharded."""
    root, geometry, kind = blank_like(root_of(view), None), Geometry.of(blank_like(view, None)), kind_of(view)

    @torch.inference_mode(False)
    def find(weight: Tensor) -> Tensor:
        is_laid_out_alike = Geometry.of(weight) == Geometry.of(root)
        memory = weight.detach() if is_laid_out_alike else torch.empty_like(root, device="cpu").copy_(weight.detach())
        return reinterpret(memory, geometry, *kind).detach()

    return find


def _sharding(tensor: Tensor) -> Any:
    return sharding_of(tensor.base if isinstance(tensor, ReplicatedView) else tensor)


def _key(tensor: ShardedTensor | ReplicatedView) -> str:
    """Returns a key by which the ranks find the tensors that they have in common."""
    _, axis, cut = _sharding(tensor)
    label = getattr(tensor, "label", "")
    owners = zlib.crc32(cut.pattern.tobytes()), cut.block
    return f"{type(tensor).__name__} {label} {tensor.shape} {tensor.dtype} {axis} {owners}"
