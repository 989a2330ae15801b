"""Finds the Python object whose memory a tensor has borrowed, as with `torch.from_numpy`.

torch keeps that object in the C++ closure that frees the storage, and has no call that returns it. So this reads the
closure. A probe of each kind first shows how the closure is recognised and where in it the object lies, and no pointer
is followed in a storage that does not match a probe.
"""

import ctypes
import functools
import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_mp._compat.tensors import storage_id

UNKNOWN = object()  # stands for the owner of memory that came through DLPack


def _words(address: int, count: int) -> list[int]:
    return list((ctypes.c_size_t * count).from_address(address))


def _deleter_and_context(tensor: Tensor) -> list[int]:
    """They follow the address of the data in a `StorageImpl`. Empty if that address is not found."""
    words, data = _words(storage_id(tensor), 8), tensor.untyped_storage().data_ptr()
    return words[words.index(data) + 1 :][:2] if data and data in words[:6] else []


@functools.cache
def _probes() -> tuple[int | None, dict[int, bool]]:
    """The deleter of borrowed memory, and for each closure's code whether the closure holds a Python object."""
    array, buffer = np.zeros(8), bytearray(8)
    probes = [torch.from_numpy(array), torch.frombuffer(buffer, dtype=torch.uint8), torch.from_dlpack(array)]
    deleter, kinds = None, {}
    if sys.platform == "linux":  # libstdc++ lays the context out as: data, two words of closure, two functions
        for probe, owner in zip(probes, (array, buffer, None)):
            found = _deleter_and_context(probe)
            if (
                found
                and all(found)
                and deleter in (None, found[0])
                and (words := _words(found[1], 5))[0] == probe.data_ptr()
            ):
                deleter, kinds[words[4]] = found[0], words[1] == id(owner)
    return deleter, kinds


def lender_of(tensor: Tensor) -> Any:
    """The array or buffer, or `UNKNOWN`. None if torch has allocated the memory, or has mapped it from a file."""
    if tensor.untyped_storage().resizable():
        return None
    (deleter, kinds), found = _probes(), _deleter_and_context(tensor)
    if not found or found[0] != deleter or (words := _words(found[1], 5))[4] not in kinds:
        return None
    return ctypes.cast(words[1], ctypes.py_object).value if kinds[words[4]] else UNKNOWN
