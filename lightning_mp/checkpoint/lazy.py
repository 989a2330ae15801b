"""Lazy tensors, which stay in their file until they are used. Every format is read through them."""

import gc
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import fsspec
import torch
from torch import Tensor

from lightning_mp.checkpoint import storage
from lightning_mp.tensor import heap
from lightning_mp.tensor.context import TORCH_PATCHES
from lightning_mp.tensor.placement import Shard
from lightning_mp.tensor.sharded import LazyTensor, own_part, proxy

MIN_BYTES = 1 << 16  # Smaller tensors of a checkpoint are read at once.
Read = Callable[[Shard | None], Tensor]  # returns this rank's shard, or for None the full tensor


def _canonical(path: Any) -> str:
    """Returns the canonical path with a final slash, so that it is a prefix of exactly the paths inside it."""
    if fsspec.utils.get_protocol(str(path)) == "file":
        path = os.path.realpath(storage.resolve(path)[1])
    return f"{str(path).rstrip('/')}/"


def lazy_tensor(
    read: Callable[[], Tensor], shape: Any, dtype: torch.dtype, read_shard: Callable[[Shard], Tensor] | None = None
) -> LazyTensor:
    """Returns a tensor that calls `read` when it is used. Without `read_shard`, a shard is cut from the full value."""

    def read_full() -> Tensor:
        heap.release()
        return read()

    tensor = proxy(LazyTensor, torch.empty(0, dtype=dtype, device="cpu"), shape, None)
    tensor.read, tensor.patches = read_full, None
    tensor.read_part = read_shard or (lambda shard: own_part(read_full(), shard))
    return tensor


class _Source:
    """Reads one lazy tensor from the checkpoint at `path`, or from memory once that checkpoint is about to go."""

    def __init__(self, path: str, read: Read) -> None:
        self.path, self._read = path, read

    def __call__(self, shard: Shard | None = None) -> Tensor:
        return self._read(shard)

    def move_to_memory(self) -> None:
        value = self._read(None)
        self._read = lambda shard: (value if shard is None else shard.take(value)).clone()  # The caller may edit it.
        _unread.discard(self)


_unread: weakref.WeakSet[_Source] = weakref.WeakSet()


def in_checkpoint(path: Any, read: Read, like: Tensor) -> Tensor:
    """Returns a lazy tensor of the checkpoint at `path`. The user may keep it, since `read_into_memory` finds it."""
    source = _Source(_canonical(path), read)
    _unread.add(source)
    result = lazy_tensor(source, like.shape, like.dtype, read_shard=source)
    result.patches = TORCH_PATCHES.hold()  # The user's code may get this tensor.
    return result


def read_into_memory(*paths: Any) -> None:
    """Reads the live lazy tensors of the checkpoints at or under `paths`, before those are replaced or removed."""
    prefixes = tuple(map(_canonical, paths)) if _unread else ()
    if any(source.path.startswith(prefixes) for source in _unread):
        gc.collect()  # Otherwise we would also read tensors that only a reference cycle keeps alive.
    for source in list(_unread):
        if source.path.startswith(prefixes):
            with suppress(OSError, RuntimeError):  # Damage must not stop a save. Using the tensor raises the error.
                source.move_to_memory()
