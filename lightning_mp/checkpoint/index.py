"""A sharded checkpoint's `.metadata`: torch's pickled index, followed by a checksum that torch does not read."""

import io
import pickle
import zlib
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import Metadata

from lightning_mp._compat.distributed_checkpoint import PRIVATE_GLOBALS

NAME = ".metadata"
_MARK = b"\nlightning_mp crc32 "


def _seal(pickled: bytes) -> bytes:
    return b"%s%08x" % (_MARK, zlib.crc32(pickled))


class _Unpickler(pickle.Unpickler):
    """The index may name torch's classes for it and nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        known = {
            "torch": name == "Size" or isinstance(vars(torch).get(name), torch.dtype),
            "torch.distributed.checkpoint.metadata": name.endswith(
                ("Metadata", "MetadataIndex", "Properties", "Meta", "ENCODING")
            ),
        }
        if not (known.get(module) or (module, name) in PRIVATE_GLOBALS) or "." in name:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which no checkpoint of lightning_mp does")
        return super().find_class(module, name)


def encode(index: Metadata) -> bytes:
    pickled = pickle.dumps(index)
    return pickled + _seal(pickled)


def decode(content: bytes) -> Any:
    """An index without the attribute `checksums`, which the first release wrote, has no checksum of its own either."""
    length = len(_seal(b""))
    sealed = content[-length:].startswith(_MARK)
    if sealed and content[-length:] != _seal(content[:-length]):
        raise ValueError("its checksum is wrong")
    index = _Unpickler(io.BytesIO(content)).load()
    if not isinstance(index, Metadata):
        raise ValueError("it holds no index")
    if hasattr(index, "checksums") and not sealed:
        raise ValueError("its checksum is missing")
    return index
