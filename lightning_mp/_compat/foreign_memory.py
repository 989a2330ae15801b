"""Tells whether a tensor has borrowed its memory from an array, a buffer or a file, as with `torch.from_numpy`.

torch does not reveal the lender, so nobody can tell whether the user still refers to it.
"""

import os
import sys
from typing import NamedTuple

import torch
from torch import Tensor


def is_borrowed(tensor: Tensor) -> bool:
    """Returns whether something other than torch's allocator owns the memory. It is always False outside Linux."""
    storage = tensor.untyped_storage()
    if sys.platform != "linux" or storage.resizable() or not storage.nbytes():
        return False
    if tensor.is_cpu and storage.is_shared():  # by `share_memory_`, or else by `from_file`
        return storage.filename is not None
    # The storages of `torch.load` are not resizable either. But torch can copy on write only what it has allocated.
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return True
    storage.data_ptr()  # this ends the copy-on-write state, and copies nothing since the clone is gone
    return False


class MappedFile(NamedTuple):
    addresses: range
    permissions: str  # such as "rw-p": readable, writable, and private (copy-on-write) rather than shared
    path: str

    @property
    def writes_through(self) -> bool:
        return self.permissions == "rw-s" and os.path.isfile(self.path)

    @property
    def is_only_read(self) -> bool:
        """Whether the mapping is read-only, or is the private mapping of a checkpoint, which only tensors refer to."""
        return self.permissions[1] != "w" or (self.permissions[3] == "p" and _may_be_checkpoint(self.path))


def mapped_files() -> list[MappedFile]:
    """Returns the files that this process has mapped into memory."""
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        rows = [line.rstrip("\n").split(maxsplit=5) for line in maps]
    return [
        MappedFile(range(*(int(end, 16) for end in row[0].split("-"))), row[1], row[5])
        for row in rows
        if row[-1].startswith("/")
    ]


def _may_be_checkpoint(path: str) -> bool:
    """Recognises the zip archive of `torch.save` and the JSON header of safetensors."""
    try:
        with open(path, "rb") as file:
            start = file.read(9)
    except OSError:  # it was a temporary download, say, and has been deleted
        return True
    return start.startswith(b"PK") or start[8:] == b"{"
