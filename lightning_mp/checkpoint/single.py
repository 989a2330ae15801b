"""The default checkpoint: the single file that one device would write."""

import copy
import ctypes
import mmap
import sys
import zipfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import fsspec
import torch
from torch import Tensor

from lightning_mp._compat.serialization import LATE_DTYPES, LateTensor
from lightning_mp._compat.tensors import storage_id, storage_users
from lightning_mp.checkpoint import errors, lazy, storage
from lightning_mp.checkpoint.stream import TensorStream, tie_key
from lightning_mp.checkpoint.walk import replaced
from lightning_mp.comm.mesh import Mesh
from lightning_mp.tensor import heap
from lightning_mp.tensor.geometry import Geometry
from lightning_mp.tensor.placement import Shard
from lightning_mp.tensor.sharded import ShardedTensor

_MIN_STREAMED_BYTES = 1 << 16  # Smaller tensors are gathered before the file is opened.


def is_local(path: Any) -> bool:
    return fsspec.utils.get_protocol(str(path)) == "file"


def local_path(path: Any) -> Path:
    return Path(storage.resolve(path)[1])


def save(checkpoint: dict[str, Any], path: Any, mesh: Mesh | None = None) -> None:
    """Writes the file atomically. With a mesh it is a collective, and rank 0 holds one large tensor at a time."""
    if mesh is None:
        with errors.writing(path, None), storage.replacing(*storage.resolve(path)) as file:
            torch.save(checkpoint, file)
        return
    stream, placeholders = TensorStream(mesh), dict[tuple, LateTensor]()

    def defer(tensor: Any, _: object) -> Any:
        """Returns a placeholder for a large tensor, which `torch.save` asks for the values when it writes them."""
        if type(tensor) is not ShardedTensor or tensor.dtype not in LATE_DTYPES or tensor.nbytes < _MIN_STREAMED_BYTES:
            return stream.gather(tensor)
        placeholder = LateTensor(tensor.shape, tensor.dtype, partial(_fetch, stream.offer(tensor)))
        return placeholders.setdefault(tie_key(tensor), placeholder)

    checkpoint = stream.replace(checkpoint, defer)
    with stream.writing(path):
        if mesh.world.rank == 0:
            with storage.replacing(*storage.resolve(path)) as file:
                torch.save(checkpoint, file)
                stream.finish()
                if any(placeholder.is_missing for placeholder in placeholders.values()):
                    raise RuntimeError("This version of `torch.save` skipped tensors. Set sharded_checkpoint=True.")


def _fetch(request: Callable[[], Tensor]) -> Tensor:
    heap.release()
    full = request()
    assert full.is_contiguous() and full.untyped_storage().nbytes() == full.nbytes
    return full


def load_lazily(path: Any, weights_only: bool | None) -> Any:
    """Loads a local file like `torch.load`, but leaves large tensors in the file until they are used."""
    file = local_path(path)
    if not file.exists():
        raise FileNotFoundError(f"Checkpoint file not found: {path}")
    if not zipfile.is_zipfile(file):  # torch cannot map its legacy format.
        return torch.load(file, map_location="cpu", weights_only=weights_only)
    mapped = torch.load(file, map_location="cpu", weights_only=weights_only, mmap=True)
    memo: dict[int, Any] = {}
    for tied in _large_tensors_by_storage(mapped):
        first = tied[0]
        # Different views of one storage are read at once, since an edit of one must reach the others.
        are_equal = all(Geometry.of(each) == Geometry.of(first) and each.dtype == first.dtype for each in tied)
        if are_equal and storage_users(first) == len(tied) + 1:
            memo |= dict.fromkeys(map(id, tied), lazy.in_checkpoint(path, partial(_read_mapped, first), first))
    return copy.deepcopy(mapped, memo)  # This copies all other tensors out of the file, and keeps their ties.


def _large_tensors_by_storage(checkpoint: Any) -> list[list[Tensor]]:
    """Returns the large, dense tensors without gradient or attributes, grouped by their storage."""
    found: dict[int, dict[int, Tensor]] = defaultdict(dict)

    def record(tensor: Tensor, _: object) -> Tensor:
        is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and tensor.is_cpu and not vars(tensor)
        if is_plain and not (tensor.requires_grad or tensor.is_quantized) and tensor.nbytes >= lazy.MIN_BYTES:
            found[storage_id(tensor)][id(tensor)] = tensor
        return tensor

    replaced(checkpoint, record)
    return [list(each.values()) for each in found.values()]


def _read_mapped(mapped: Tensor, shard: Shard | None) -> Tensor:
    """Copies a memory-mapped tensor, or this rank's shard of it, and evicts the pages that this has touched."""
    value, memory = (mapped if shard is None else shard.take(mapped)).clone(), mapped.untyped_storage()
    start = (memory.data_ptr() + mmap.PAGESIZE - 1) // mmap.PAGESIZE * mmap.PAGESIZE
    length = (memory.data_ptr() + memory.nbytes() - start) // mmap.PAGESIZE * mmap.PAGESIZE
    # Evicted pages come back from the file. On a big-endian host torch has swapped their bytes, which would be lost.
    if sys.platform == "linux" and length > 0 and sys.byteorder == "little":
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
    return value
