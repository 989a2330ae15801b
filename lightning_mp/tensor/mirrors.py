"""Whole copies of sharded tensors, for code that wants raw memory: `data_ptr()`, a storage, numpy or DLPack.

A mirror and its slice are kept equal. What was written to the mirror reaches the slice before the slice is next used,
and the mirror is gathered again when the slice is edited. All ranks of a group open and close their mirrors together.
"""

import sys
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from lightning_mp.comm.group import Group
from lightning_mp.tensor.collectives import Sharding, assemble

_KEY = "_lightning_mp_mirrors"  # of a slice's storage, so that they end with it
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

opened: list[tuple[Group, weakref.ref["Mirror"]]] = []


class Alias:
    """Finds a tensor's elements again for as long as anything else keeps its memory."""

    def __init__(self, tensor: Tensor) -> None:
        self._storage, self._dtype = StorageWeakRef(tensor.untyped_storage()), tensor.dtype
        self._geometry = (tensor.storage_offset(), tensor.shape, tensor.stride())

    def __call__(self) -> Tensor | None:
        storage = torch.UntypedStorage._new_with_weak_ptr(self._storage.cdata)
        if storage is None:
            return None
        with torch.inference_mode(False):
            return torch.empty(0, dtype=self._dtype, device=storage.device).set_(storage, *self._geometry)


def _bits(tensor: Tensor) -> Tensor:
    """As integers, among which a NaN equals itself."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.view(_INTEGERS[tensor.element_size()])


def carry_over(target: Tensor, before: Tensor, after: Tensor) -> bool:
    """Give `target` the elements in which `after` differs from `before`. Returns whether there were any."""
    if target.is_meta or torch.equal(_bits(before), _bits(after)):
        return False
    changed = _bits(before) != _bits(after)
    with torch.inference_mode(target.is_inference()):
        merged = torch.where(changed.any(-1) if after.is_complex() else changed, after.detach(), target.detach())
        target.data.copy_(merged)
    return True


class Mirror:
    def __init__(self, local: Tensor, sharding: Sharding, order: Sequence[int] | None, what: str) -> None:
        self._slice, self._sharding, self._what = Alias(local), sharding, what
        with torch.inference_mode(False):
            self.value = assemble(local, sharding, what, order).clone()
            self._seen = sharding.take(self.value).clone()  # this rank's part, when the two last agreed
        self._own_holders = self._holders()

    def _holders(self) -> int:
        storage = self.value.untyped_storage()
        return torch._C._storage_Use_Count(storage._cdata) + sys.getrefcount(storage)

    def is_held(self) -> bool:
        """Whether the user still has an address, an array or a storage of it."""
        return self._holders() > self._own_holders

    def flush(self) -> None:
        """Carry what was written to the mirror to the slice."""
        local, part = self._slice(), self._sharding.take(self.value)
        if local is not None and carry_over(local, self._seen, part):
            self._seen.copy_(part)

    def is_stale(self) -> bool:
        local = self._slice()
        return local is not None and not torch.equal(_bits(local), _bits(self._seen))

    def refresh(self) -> None:
        """Collective."""
        self.flush()
        local = self._slice()
        assert local is not None
        self.value.copy_(assemble(local, self._sharding, self._what))
        self._seen.copy_(local)

    def close(self) -> None:
        local = self._slice()
        if local is not None:
            found = vars(local.untyped_storage())[_KEY]
            del found[next(key for key, mirror in found.items() if mirror is self)]


def of(local: Tensor) -> Iterable[Mirror]:
    """The mirrors of all that shares a slice's memory."""
    if not opened or not torch._C._has_storage(local):
        return ()
    return list(vars(local.untyped_storage()).get(_KEY, {}).values())


def find(local: Tensor, key: Any) -> Mirror | None:
    return vars(local.untyped_storage()).get(_KEY, {}).get(key)


def open_mirror(local: Tensor, key: Any, sharding: Sharding, order: Sequence[int] | None, what: str) -> Mirror:
    """Collective."""
    mirror = vars(local.untyped_storage()).setdefault(_KEY, {})[key] = Mirror(local, sharding, order, what)
    opened.append((sharding.group, weakref.ref(mirror)))
    return mirror


def flush(local: Tensor) -> None:
    for mirror in of(local):
        mirror.flush()


def refresh(local: Tensor) -> None:
    for mirror in of(local):
        mirror.refresh()


def settle() -> None:
    """Collective, once slices have changed unseen. Brings mirrors that are still held up to date, and ends the rest."""
    entries = [(group, ref()) for group, ref in opened]
    opened.clear()
    for group in dict.fromkeys(group for group, _ in entries):
        mirrors = [mirror for each, mirror in entries if each is group]
        for mirror in filter(None, mirrors):
            mirror.flush()
        mine = [None if mirror is None else mirror.is_held() for mirror in mirrors]
        everyones = [[None] * len(mine)] if group.health.broken else group.gather_objects(mine, "raw memory in use")
        for mirror, *held in zip(mirrors, *everyones):
            if mirror is not None and any(held) and None not in held:
                mirror.refresh()
                opened.append((group, weakref.ref(mirror)))
            elif mirror is not None:
                mirror.close()
