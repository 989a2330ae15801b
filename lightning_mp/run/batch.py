"""The first rank of a replica broadcasts its batch and its random state, so that the others cannot differ."""

import hashlib
import io
import pickle
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from lightning_mp._compat.notices import rank_zero_warn
from lightning_mp.comm.group import Group
from lightning_mp.comm.transports.base import as_bytes
from lightning_mp.run.module_state import is_plain
from lightning_mp.run.random_state import RandomState
from lightning_mp.tensor.sharded import memory_order

_INLINE_BYTES = 4096  # smaller CPU tensors travel inside the pickle
_INLINE_PICKLE_BYTES = 1 << 20  # a larger pickle is broadcast by itself, which saves copying it
_ALIGNMENT = 64


def _is_plain_tensor(value: Any) -> bool:
    """Excludes a Parameter, whose own pickling keeps its class."""
    return type(value) is Tensor and is_plain(value)


def _is_large_array(array: np.ndarray) -> bool:
    return type(array) in (np.ndarray, np.memmap) and not array.dtype.hasobject and array.nbytes > _INLINE_BYTES


@runtime_checkable
class _Movable(Protocol):
    """A tensor, or an object that moves its own tensors."""

    def to(self, *args: Any) -> Any: ...


class _Array(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    order: Any


class _Packer(pickle.Pickler):
    """Pickles a batch without its large tensors and arrays, which are broadcast directly.

    `exact` says whether they have the layout and alignment that the receivers' copies will have. Sums over another
    layout may round differently, which would make the ranks' weights drift.
    """

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.large: list[Tensor] = []
        self.exact = True
        self._numbers: dict[int, int] = {}
        self._seen: list[Any] = []  # keeps temporaries alive, so that their ids are not reused

    def persistent_id(self, value: Any) -> Any:
        is_array = isinstance(value, np.ndarray) and _is_large_array(value)
        if not is_array and not _is_plain_tensor(value):
            return None
        if id(value) in self._numbers:
            return self._numbers[id(value)]
        self._numbers[id(value)] = len(self._numbers)
        self._seen.append(value)
        return self._describe_array(value) if is_array else self._describe_tensor(value)

    def _describe_array(self, array: np.ndarray) -> _Array:
        order: Any = "F" if np.isfortran(array) else "C"
        self.exact &= array.flags.forc
        with warnings.catch_warnings(action="ignore"):  # torch warns about read-only arrays
            self.large.append(torch.from_numpy(np.asarray(array).ravel(order).view(np.uint8)))
        return _Array(array.shape, array.dtype, order)

    def _describe_tensor(self, value: Tensor) -> tuple:
        order = memory_order(value, -1) or tuple(range(value.ndim))
        dense = value.detach().resolve_conj().resolve_neg().permute(order).contiguous()
        self.exact &= dense.data_ptr() == value.data_ptr() and dense.data_ptr() % _ALIGNMENT == 0
        inline = as_bytes(dense).numpy().tobytes() if dense.is_cpu and dense.nbytes <= _INLINE_BYTES else None
        if inline is None:
            self.large.append(dense)
        return tuple(value.shape), order, value.dtype, value.requires_grad, value.is_cpu, inline


class _Unpacker(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, broadcast: "BatchBroadcast", large: Iterator[Tensor] | None) -> None:
        super().__init__(file)
        self._broadcast, self._large = broadcast, large
        self._tensors: list[Any] = []

    def persistent_load(self, description: Any) -> Any:
        if isinstance(description, int):
            return self._tensors[description]
        if isinstance(description, _Array):
            self._tensors.append(array := np.empty(*description))
            self._receive(torch.from_numpy(array.ravel(description.order).view(np.uint8)))
            return array
        shape, order, dtype, requires_grad, is_cpu, inline = description
        device = self._broadcast.device
        pinned = is_cpu and device.type == "cuda"
        tensor = torch.empty_permuted(shape, order, dtype=dtype, device="cpu" if is_cpu else device, pin_memory=pinned)
        if inline:
            as_bytes(tensor).copy_(torch.frombuffer(bytearray(inline), dtype=torch.uint8))
        elif inline is None:
            self._receive(as_bytes(tensor))
        self._tensors.append(tensor.requires_grad_(requires_grad))
        return self._tensors[-1]

    def _receive(self, raw: Tensor) -> None:
        if self._large is not None:
            raw.copy_(as_bytes(next(self._large)))
        else:
            self._broadcast.group.broadcast(raw, 0, "broadcasting the batch")


def fingerprint(batch: Any) -> int | None:
    """Returns a hash that is equal for equal batches in any process, or None if the batch cannot be pickled."""
    file = io.BytesIO()
    packer = _Packer(file)
    packer.fast = True  # disables the memo, which tells equal strings apart by identity
    try:
        packer.dump(batch)
    except Exception:
        return None
    digest = hashlib.sha1(file.getbuffer(), usedforsecurity=False)
    for tensor in packer.large:
        digest.update(as_bytes(tensor).cpu().numpy().data)
    return int.from_bytes(digest.digest()[:8])


class BatchBroadcast:
    def __init__(self, group: Group, device: torch.device) -> None:
        self.group, self.device, self.random_state = group, device, RandomState(device)

    def batch(self, batch: Any, is_moved: bool = False) -> Any:
        """Broadcasts the first rank's batch and random state, and returns the batch.

        A broadcast between devices does not block the hosts. So if the caller is about to move the batch to the device
        (`is_moved`), the first rank moves its large tensors before it sends them.
        """
        if is_moved and self.group.rank == 0 and self.group.device is not None:
            batch = apply_to_collection(batch, _Movable, self._moved)
        with self.group.steady():  # the pickle tells all ranks which broadcasts follow
            return self._send_or_receive(batch)

    def _moved(self, value: Any) -> Any:
        """Moves a large tensor.

        An object with its own `to` is left to the caller, since that may do more than move it.
        """
        is_large = _is_plain_tensor(value) and value.nbytes > _INLINE_BYTES
        return value.to(self.device, non_blocking=self.device.type == "cuda") if is_large else value

    def _send_or_receive(self, batch: Any) -> Any:
        tag = "broadcasting the batch"
        if self.group.rank > 0:
            file = io.BytesIO(self.group.broadcast_bytes(b"", 0, tag))
            self.random_state.restore(file)
            length = int.from_bytes(file.read(8), "little")
            if length > _INLINE_PICKLE_BYTES:
                self.group.broadcast_buffer(pickled := bytearray(length), 0, tag)
                file = io.BytesIO(pickled)
            return _Unpacker(file, self, None).load() if length else batch
        file = io.BytesIO()
        packer = _Packer(file)
        try:
            packer.dump(batch)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            rank_zero_warn(f"The batch cannot be pickled ({error}), so each rank uses its own. They must be equal.")
            self.group.broadcast_bytes(self.random_state.dump(), 0, tag)
            return batch
        inline = file.getvalue() if file.tell() <= _INLINE_PICKLE_BYTES else b""
        self.group.broadcast_bytes(self.random_state.dump() + file.tell().to_bytes(8, "little") + inline, 0, tag)
        if not inline:
            self.group.broadcast_buffer(file.getbuffer(), 0, tag)
        for tensor in packer.large:
            self.group.broadcast(as_bytes(tensor), 0, tag)
        file.seek(0)
        return batch if packer.exact else _Unpacker(file, self, iter(packer.large)).load()
