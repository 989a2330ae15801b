"""The default checkpoint: the one file that one device would write."""

import copy
import ctypes
import mmap
import pickle
import sys
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import fsspec
import torch
from torch import Tensor

from lightning_mp._compat.tensors import storage_id, storage_users
from lightning_mp.checkpoint import lazy, storage
from lightning_mp.checkpoint.gathering import Stream
from lightning_mp.checkpoint.memory import is_out_of_memory
from lightning_mp.checkpoint.walk import replaced
from lightning_mp.comm.mesh import Mesh
from lightning_mp.tensor.geometry import Geometry
from lightning_mp.tensor.placement import Shard

LAZY_BYTES = 1 << 16  # smaller tensors are read at once


def is_local(path: Any) -> bool:
    return fsspec.utils.get_protocol(str(path)) == "file"


def local_path(path: Any) -> Path:
    return Path(fsspec.core.url_to_fs(str(path))[1])


def save(checkpoint: dict[str, Any], path: Any) -> None:
    with storage.replacing(*fsspec.core.url_to_fs(str(path))) as file:
        torch.save(checkpoint, file)


def save_from_slices(checkpoint: dict[str, Any], path: Any, mesh: Mesh) -> None:
    """Collective. Rank 0 writes the file."""
    stream = Stream(checkpoint, mesh)
    with failing_together(mesh, path):
        try:
            if mesh.world.rank == 0:
                with storage.replacing(*fsspec.core.url_to_fs(str(path))) as file:
                    stream.write(file)
        finally:
            if not mesh.health.broken:
                stream.finish()


@contextmanager
def failing_together(mesh: Mesh | None, path: Any) -> Iterator[None]:
    """If a rank cannot write, all raise."""
    error = None
    try:
        yield
    except Exception as caught:
        if mesh is not None and mesh.health.broken:  # a collective would only hide the cause
            raise
        error = caught
    # `torch.save` follows a failed write with a RuntimeError of its own.
    cause = error.__context__ if type(error) is RuntimeError and isinstance(error.__context__, OSError) else error
    mine = None if cause is None else f"{type(cause).__name__}: {cause}"
    everyones = [mine] if mesh is None else mesh.world.distinct(mine, "writing a checkpoint").values()
    if error is not None and not isinstance(cause, OSError):
        raise error
    problems = [problem for problem in everyones if problem is not None]
    if problems:
        raise OSError(f"Could not write {path} ({problems[0]}). No earlier checkpoint is lost.") from error


@contextmanager
def naming_the_file(path: Any) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, PermissionError):
        raise
    except pickle.UnpicklingError as error:
        raise pickle.UnpicklingError(f"Cannot load {path}. {error}") from None
    except (RuntimeError, EOFError, OSError, KeyError, IndexError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        reason = str(error).splitlines()[0][:160] if str(error) else type(error).__name__
        raise RuntimeError(f"{path} is truncated, damaged or no checkpoint ({reason}). Use an earlier one.") from error


def load_lazily(path: Any, weights_only: bool | None) -> Any:
    """Large tensors stay in the file until they are read, and leave no pages in memory afterwards."""
    file = local_path(path)
    if not file.exists():
        raise FileNotFoundError(f"Checkpoint file not found: {path}")
    if not zipfile.is_zipfile(file):
        return torch.load(file, map_location="cpu", weights_only=weights_only)
    mapped = torch.load(file, map_location="cpu", weights_only=weights_only, mmap=True)
    copies: dict[int, Any] = {}
    for twins in _large_by_storage(mapped):
        first = twins[0]
        is_one_tensor = all(Geometry.of(each) == Geometry.of(first) and each.dtype == first.dtype for each in twins)
        if is_one_tensor and storage_users(first) == len(twins) + 1:  # or edits of one would have to reach the others
            copies |= dict.fromkeys(map(id, twins), lazy.tensor(path, partial(_read_mapped, first), first))
    return copy.deepcopy(mapped, copies)  # all else leaves the file, and keeps its ties


def _large_by_storage(checkpoint: Any) -> list[list[Tensor]]:
    """Those of its tensors that are large and have nothing to them but their values."""
    found: dict[int, dict[int, Tensor]] = defaultdict(dict)

    def note(tensor: Tensor, _: object) -> Tensor:
        is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and tensor.is_cpu and not vars(tensor)
        if is_plain and not (tensor.requires_grad or tensor.is_quantized) and tensor.nbytes >= LAZY_BYTES:
            found[storage_id(tensor)][id(tensor)] = tensor
        return tensor

    replaced(checkpoint, note)
    return [list(each.values()) for each in found.values()]


def _read_mapped(mapped: Tensor, part: Shard | None) -> Tensor:
    value, storage = (mapped if part is None else part.take(mapped)).clone(), mapped.untyped_storage()
    start = (storage.data_ptr() + mmap.PAGESIZE - 1) // mmap.PAGESIZE * mmap.PAGESIZE  # only whole pages can go
    length = (storage.data_ptr() + storage.nbytes() - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if sys.platform == "linux" and length > 0 and sys.byteorder == "little":  # unedited pages come back from the file
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
    return value
