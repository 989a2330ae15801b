"""A mirror is a full copy of a sharded tensor that is kept equal to the shards.

It serves code that needs the memory in one piece: `data_ptr()`, storages, numpy, DLPack, exported modules, and any
tensor that shared a weight's memory before the weight was sharded.

Writes to the mirror reach the shard before the shard is next used, and the mirror is gathered again when the shard is
edited. All ranks of a group open and close their mirrors in lockstep.
"""

import gc
import math
import sys
import weakref
import zlib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from lightning_mp._compat.recomputation import unrecorded
from lightning_mp._compat.tensors import has_storage, storage_at, storage_users
from lightning_mp.comm.group import Group
from lightning_mp.tensor.context import Context, context_of
from lightning_mp.tensor.placement import Replicate, Shard
from lightning_mp.tensor.redistribute import redistribute
from lightning_mp.tensor.sketch import differ, on_host

_KEY = "_lightning_mp_mirrors"  # an attribute of a shard's storage, so that the mirrors end with it
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SETTLES_IN_A_STEP = 3


class Alias:
    """A weak reference to a tensor's memory.

    Calling it returns the tensor for as long as anything else keeps the storage.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._storage, self._dtype = StorageWeakRef(tensor.untyped_storage()), tensor.dtype
        self._geometry = (tensor.storage_offset(), tensor.shape, tensor.stride())

    def __call__(self) -> Tensor | None:
        storage = storage_at(self._storage)
        if storage is None:
            return None
        with torch.inference_mode(False):
            return torch.empty(0, dtype=self._dtype, device=storage.device).set_(storage, *self._geometry)


def _bits(tensor: Tensor) -> Tensor:
    """Views a tensor as integers, so that a NaN equals itself."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.view(_INTEGERS[tensor.element_size()])


def _equal(first: Tensor, second: Tensor) -> bool:
    """Compares bit by bit. A CPU compares one element at a time, so the elements are made as wide as possible."""
    pair = [_bits(first), _bits(second)]
    with suppress(RuntimeError):  # the strides or the offset do not allow it
        pair = [each.view(torch.int64) for each in pair]
    return torch.equal(*pair)


def checksum(tensor: Tensor) -> int:
    """Returns the CRC-32 of a dense tensor's memory."""
    return zlib.crc32(tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8).cpu().numpy().data)


def carry_over(target: Tensor, before: Tensor, after: Tensor) -> bool:
    """Copies the elements in which `after` differs from `before` into `target`. Returns whether there were any."""
    if target.is_meta or _equal(before, after):
        return False
    merge(target, before, after)
    return True


def merge(target: Tensor, before: Tensor, after: Tensor) -> None:
    """Works as `carry_over`, but rewrites all of `target`, so that the host need not read any value."""
    changed = _bits(before) != _bits(after)
    with torch.inference_mode(target.is_inference()):
        merged = torch.where(changed.any(-1) if after.is_complex() else changed, after.detach(), target.detach())
        target.data.copy_(merged)


class Mirror:
    """Keeps the full tensor `value` equal to the ranks' shards, of which `local` is this rank's.

    They must start equal.
    """

    def __init__(self, local: Tensor, sharding: Shard, label: str, value: Tensor) -> None:
        self._label = label
        with torch.inference_mode(value.is_inference()), unrecorded():
            self.value = value.data
        self._follow(local, sharding)
        self._bytes = value.untyped_storage().nbytes()
        self._own_holders = math.inf  # references held by this package; unknown unless the mirror owns its memory
        self.is_written = False  # whether it was written to since the ranks last compared their mirrors
        self.age = 0  # how many calls of `settle` it has survived

    def _follow(self, local: Tensor, sharding: Shard) -> None:
        self._slice, self._sharding = Alias(local), sharding
        with torch.inference_mode(self.value.is_inference()), unrecorded():
            self._seen = sharding.take(self.value).clone()  # this rank's shard when both last agreed

    def open(self, key: Any = None, owns_memory: bool = False, neighbours: int = 0) -> "Mirror":
        """Registers the mirror, which all ranks of the group must do. `find` finds it only if it has a `key`.

        A mirror that `owns_memory` lasts while more tensors use its storage than itself and its `neighbours`.
        """
        if owns_memory:
            self._own_holders = self._holders() - storage_users(self.value) + 2 + neighbours
        self._key = object() if key is None else key
        vars(self._local().untyped_storage()).setdefault(_KEY, {})[self._key] = self
        context_of(self._sharding.group).mirrors.append((self._sharding.group, weakref.ref(self)))
        return self

    def is_lasting_copy_of(self, shape: Sequence[int], sharding: Shard) -> bool:
        return self._own_holders < math.inf and (self.value.shape, self._sharding) == (shape, sharding)

    def move(self, local: Tensor, sharding: Shard) -> None:
        """Follows the new local shard after a resharding."""
        self.close()
        self._follow(local, sharding)
        self.open(key_of(local, sharding) if isinstance(self._key, tuple) else None)

    def close(self) -> None:
        opened = context_of(self._sharding.group).mirrors
        opened[:] = [(group, ref) for group, ref in opened if ref() is not self]
        self._forget()

    def _forget(self) -> None:
        local = self._slice()
        found = {} if local is None else vars(local.untyped_storage())[_KEY]
        for key in [key for key, mirror in found.items() if mirror is self]:
            del found[key]

    def _local(self) -> Tensor:
        local = self._slice()
        assert local is not None
        return local

    def _holders(self) -> float:
        storage = self.value.untyped_storage()
        return storage_users(self.value) + sys.getrefcount(storage)

    def is_held(self) -> bool:
        """Returns whether the user still holds an address, an array or a storage of the mirror."""
        return self._holders() > self._own_holders

    def flush(self) -> None:
        """Copies writes to the mirror into the local shard."""
        if self.value.untyped_storage().nbytes() < self._bytes:
            self.close()
            raise RuntimeError(
                f"The storage of {self._label} was shrunk, but it is sharded, so that frees nothing. To offload it, "
                "resize the storage of `local_tensor(t)`, or assign to its `.data`."
            )
        with torch.inference_mode(self.value.is_inference()), unrecorded():
            local, part = self._slice(), self._sharding.take(self.value)
            if local is not None and carry_over(local, self._seen, part):
                self._seen.copy_(part)
                self.is_written = True

    def fingerprint(self) -> list[float] | None:
        """Returns a sketch by which the ranks compare their mirrors, or None if there are no elements."""
        return on_host(self.value) if self.value.numel() else None

    def is_stale(self) -> bool:
        return not _equal(self._local(), self._seen)

    def refresh(self) -> None:
        """Collective. Copies writes into the shards, checks that the ranks agree, and gathers the mirror again."""
        self.flush()
        _check([self], self._sharding.group)
        self.gather()

    def gather(self) -> None:
        """Collective. Overwrites the mirror with the shards."""
        with torch.inference_mode(self.value.is_inference()), unrecorded():
            tag = f"gathering {self._label} for its raw memory"
            self.value.copy_(redistribute(self._local(), self._sharding, Replicate(self._sharding.group), tag))
            self._seen.copy_(self._local())


def _check(mirrors: Sequence[Mirror | None], group: Group) -> None:
    """Collective.

    Raises unless all ranks have written the same values, since a shard takes only its own rank's writes.
    """
    with unrecorded():  # sketches are slow, so a plain sum first finds the untouched mirrors
        sums = [each and (each.is_written, _sum_of_bits(each.value)) for each in mirrors]
        by_rank = zip(*group.distinct(sums, "comparing raw memory").values())
        mirrors = [each for each, found in zip(mirrors, by_rank) if len(set(found)) > 1 or (each and each.is_written)]
        if not mirrors:
            return
        mine = [None if mirror is None else mirror.fingerprint() for mirror in mirrors]
    for mirror, first, *others in zip(mirrors, *group.distinct(mine, "comparing raw memory").values()):
        if mirror is None or first is None:
            continue
        mirror.is_written = False
        if any(other is not None and differ(first, other) for other in others):
            mirror.close()
            raise RuntimeError(
                f"The ranks of one replica wrote different values into the memory of {mirror._label}, which is "
                "sharded. Make the same edit on all ranks, not under `is_global_zero` or with their own random numbers."
            )


def _sum_of_bits(tensor: Tensor) -> int:
    bits = _bits(tensor)
    return int(bits.sum(dtype=bits.dtype))


def _by_group(context: Context) -> dict[Group, list[Mirror | None]]:
    """Returns the open mirrors of each group. None stands for a mirror whose shard has been freed."""
    found = defaultdict(list)
    for group, ref in context.mirrors:
        found[group].append(ref())
    return found


def key_of(local: Tensor, sharding: Shard) -> tuple:
    """Returns the key of the mirror that provides a tensor's raw memory.

    `local` must be the shard of a root, not a view.
    """
    return sharding, local.shape, local.stride(), local.storage_offset()


def of(local: Tensor) -> Sequence[Mirror]:
    """Returns the mirrors of all tensors that share a shard's storage."""
    if not has_storage(local):
        return ()
    return list(vars(local.untyped_storage()).get(_KEY, {}).values())


def find(local: Tensor, key: Any) -> Mirror | None:
    return vars(local.untyped_storage()).get(_KEY, {}).get(key)


def flush(local: Tensor) -> None:
    for mirror in of(local):
        mirror.flush()


def refresh(local: Tensor) -> None:
    for mirror in of(local):
        mirror.refresh()


def check_all(context: Context) -> None:
    """Collective within the replica. Checks that its ranks have written the same values to their mirrors.

    Other replicas are not in lockstep here, so mirrors that span replicas are left to `settle`.
    """
    for group, mirrors in _by_group(context).items():
        if group is group.of_mesh.mesh().model:
            _check(mirrors, group)


def settle(context: Context | None) -> None:
    """Collective. Updates the mirrors that the user still holds and closes the rest, after shards may have changed."""
    if context is None or not context.mirrors:
        return
    entries = {id(entry): entry for entry in context.mirrors}  # a rank may open more while the others wait for it
    for group, mirrors in _by_group(context).items():
        for mirror in filter(None, mirrors):
            mirror.flush()
        if any(each and each.age == _SETTLES_IN_A_STEP and each.is_held() for each in mirrors):
            gc.collect()  # an exporter leaves reference cycles behind, which would keep its mirrors
        by_rank: list[list[Any]] = [[None] * len(mirrors)]  # for each rank and mirror: (is held, is stale)
        if not group.health.broken:
            _check(mirrors, group)
            mine = [each and (each.is_held(), each.is_stale()) for each in mirrors]
            by_rank = group.gather_objects(mine, "raw memory in use")
        context.mirrors[:] = [entry for entry in context.mirrors if entry[0] is not group or id(entry) not in entries]
        for mirror, *states in zip(mirrors, *by_rank):
            if mirror is not None and None not in states and any(is_held for is_held, _ in states):
                context.mirrors.append((group, weakref.ref(mirror)))
                mirror.age += 1
                if any(is_stale for _, is_stale in states):
                    mirror.gather()
            elif mirror is not None:
                mirror._forget()


def drop_unless_common(context: Context, group: Group) -> None:
    """Collective, before a run. Closes all mirrors if any rank has none, as when it has freed its sharded tensors."""
    if group.any([not context.mirrors], "raw memory in use")[0]:
        for _, ref in list(context.mirrors):
            if (mirror := ref()) is not None:
                mirror.close()
        context.mirrors.clear()
