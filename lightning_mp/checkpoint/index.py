"""A sharded checkpoint's `.metadata`: torch's pickled index, then our contents and a checksum, which torch ignores.

Only a folder of an earlier release has its index decoded here. In others the contents (see `contents.py`) tell a rank
where its chunks are, and the index (see `fragments.py`) is for torch's tools.
"""

import io
import json
import pickle
import re
import zlib
from collections.abc import Sequence
from enum import Enum, EnumType
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import metadata

from lightning_mp._compat.distributed_checkpoint import PRIVATE_GLOBALS

NAME = ".metadata"
REST = "lightning_mp"  # the key of the one entry that is no tensor
_SEAL = b"\nlightning_mp crc32 %08x"
_POINTER = b"\nlightning_mp contents %016x"
_POINTER_BYTES, _SEAL_BYTES = len(_POINTER % 0), len(_SEAL % 0)
END_BYTES = _POINTER_BYTES + _SEAL_BYTES
_BLOCK_BYTES = 1 << 18  # of torch's index; the ranks share out the blocks to check them


class Entry(NamedTuple):
    """Where a chunk of the tensor under `key` is stored."""

    key: str
    file: str
    offset: int
    length: int
    checksum: int | None  # its CRC-32, which the first release did not record


class Chunk(NamedTuple):
    """Which block of a tensor an entry holds."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]


def ending(pickled: Sequence[bytes | memoryview], contents: dict[str, Any]) -> bytes:
    """What follows the `pickled` buffers, which are the index's head and its fragments.

    The last checksum is that of the whole file. `blocks` has its value so far at the end of each block, so that each
    block, and the contents, can be checked alone.
    """
    blocks = [(0, 0)]
    for buffer in (*pickled, pickle.STOP):
        for start in range(0, len(buffer), _BLOCK_BYTES):
            block, (end, checksum) = buffer[start : start + _BLOCK_BYTES], blocks[-1]
            blocks.append((end + len(block), zlib.crc32(block, checksum)))
    end, checksum = blocks[-1]
    text = json.dumps({**contents, "blocks": blocks}, separators=(",", ":")).encode() + _POINTER % end
    return pickle.STOP + text + _SEAL % zlib.crc32(text, checksum)


def start_of_contents(end: bytes) -> int | None:
    """From the file's last `END_BYTES`. Folders of earlier releases have no contents."""
    found = re.match(rb"\nlightning_mp contents ([0-9a-f]{16})", end)
    return None if found is None else int(found[1], 16)


def decode_contents(tail: bytes) -> dict[str, Any]:
    """From the file's bytes that follow torch's index."""
    contents = json.loads(tail[:-END_BYTES])
    if tail[-_SEAL_BYTES:] != _SEAL % zlib.crc32(tail[:-_SEAL_BYTES], contents["blocks"][-1][1]):
        raise ValueError("its checksum is wrong")
    return contents


def _enum_member(kind: Any, name: str) -> Enum:
    """Stands for `getattr`, by which early releases of Python 3.11 pickle an enum's member."""
    if not isinstance(kind, EnumType):
        raise pickle.UnpicklingError("it refers to builtins.getattr, which no checkpoint of lightning_mp does")
    return kind[name]


class _Unpickler(pickle.Unpickler):
    """The index may name torch's classes for it and nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("builtins", "getattr"):
            return _enum_member
        known = {
            "torch": name == "Size" or isinstance(vars(torch).get(name), torch.dtype),
            "torch.distributed.checkpoint.metadata": name.endswith(
                ("Metadata", "MetadataIndex", "Properties", "Meta", "ENCODING")
            ),
        }
        if not (known.get(module) or (module, name) in PRIVATE_GLOBALS) or "." in name:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which no checkpoint of lightning_mp does")
        return super().find_class(module, name)


def is_sealed(end: bytes) -> bool:
    """Whether a file that ends so has our checksum."""
    return end[-_SEAL_BYTES:-8] == (_SEAL % 0)[:-8]


def decode(content: bytes) -> Any:
    """torch's index. One without `checksums`, which the first release wrote, has no checksum of its own either."""
    sealed = is_sealed(content)
    if sealed and content[-_SEAL_BYTES:] != _SEAL % zlib.crc32(content[:-_SEAL_BYTES]):
        raise ValueError("its checksum is wrong")
    index = _Unpickler(io.BytesIO(content)).load()
    if not isinstance(index, metadata.Metadata):
        raise ValueError("it holds no index")
    if hasattr(index, "checksums") and not sealed:
        raise ValueError("its checksum is missing")
    return index
