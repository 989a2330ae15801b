"""Tensors that stay in their checkpoint until they are used. A program may keep one for longer than that exists."""

import gc
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import fsspec
import torch
from torch import Tensor

from lightning_mp.tensor import heap
from lightning_mp.tensor.context import TORCH_PATCHES
from lightning_mp.tensor.placement import Shard
from lightning_mp.tensor.sharded import LazyTensor, own_part, proxy

Read = Callable[[Shard | None], Tensor]  # gives a whole tensor, or this rank's part of it


def _place(path: Any) -> str:
    """One spelling for a path. It ends with a slash, so that the places inside it begin with it."""
    if fsspec.utils.get_protocol(str(path)) == "file":
        path = os.path.realpath(fsspec.core.url_to_fs(str(path))[1])
    return f"{str(path).rstrip('/')}/"


def lazy_tensor(
    read: Callable[[], Tensor], shape: Any, dtype: torch.dtype, read_part: Callable[[Shard], Tensor] | None = None
) -> LazyTensor:
    """Without `read_part`, a rank reads all of it to take its part."""

    def read_in_a_tidy_heap() -> Tensor:
        heap.release()
        return read()

    tensor = proxy(LazyTensor, torch.empty(0, dtype=dtype, device="cpu"), shape, None)
    tensor.read, tensor.patches = read_in_a_tidy_heap, None
    tensor.read_part = read_part or (lambda part: own_part(read_in_a_tidy_heap(), part))
    return tensor


class _Source:
    """Reads one tensor. It lives as long as the tensor that needs it."""

    def __init__(self, place: str, read: Read) -> None:
        self.place, self._read = place, read

    def __call__(self, part: Shard | None = None) -> Tensor:
        return self._read(part)

    def move_to_memory(self) -> None:
        value = self._read(None)
        self._read = lambda part: (value if part is None else part.take(value)).clone()  # as the file gives a copy
        _on_storage.discard(self)


_on_storage: weakref.WeakSet[_Source] = weakref.WeakSet()


def tensor(path: Any, read: Read, like: Tensor) -> Tensor:
    """A tensor whose value `read` gets from the checkpoint at `path`."""
    source = _Source(_place(path), read)
    _on_storage.add(source)
    result = lazy_tensor(source, like.shape, like.dtype, read_part=source)
    result.patches = TORCH_PATCHES.hold()  # the user's code may get this tensor
    return result


def rescue(*paths: Any) -> None:
    """Read this process's living tensors from the checkpoints at or under `paths`, which may be about to go."""
    places = tuple(map(_place, paths)) if _on_storage else ()
    if any(source.place.startswith(places) for source in _on_storage):
        gc.collect()  # or tensors that only a reference cycle holds would be read too
    for source in list(_on_storage):
        if source.place.startswith(places):
            with suppress(OSError, RuntimeError):  # that must not stop a save, and using the tensor will raise it
                source.move_to_memory()
