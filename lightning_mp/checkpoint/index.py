"""The layout of a sharded checkpoint, in which a rank finds its chunks without reading about the other ranks'.

    .metadata                  torch's index | contents as JSON | offset of the contents | CRC-32 of the file
    data-<id>/__<rank>_0.distcp    entry | entry | ... | table

An *entry* is the output of `torch.save` for one chunk of a tensor. One more entry holds the *skeleton*: the checkpoint
with a meta tensor in place of each of those tensors. The *contents* say how each tensor is cut into chunks and which
rank wrote each, and that rank's *table* says where in its file the chunk is. torch ignores contents and tables, and
reads its own index (see `torch_index.py`), which we only check.
"""

import json
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from lightning_mp.params.layout import Chunking

NAME = ".metadata"
SKELETON = "lightning_mp"  # the key of the skeleton's entry
SUBFOLDER, DATA_FILE = re.compile("data-[0-9a-f]{8}"), re.compile(r"__(\d+)_0\.distcp")
NO_CHECKSUM = -1  # The first release recorded none.
# A row of a table. `tensor` is a number from `number_keys`, and `start` is the chunk's offset along the sharded axis.
ROW = np.dtype([(name, "<i8") for name in ("tensor", "start", "offset", "length", "checksum")])

_POINTER, _CHECKSUM = b"\nlightning_mp contents %016x", b"\nlightning_mp crc32 %08x"
_CHECKSUM_BYTES = len(_CHECKSUM % 0)
FOOTER_BYTES = len(_POINTER % 0) + _CHECKSUM_BYTES
_BLOCK_BYTES = 1 << 18


class Entry(NamedTuple):
    """The byte range that holds a chunk of the tensor `key`, and its CRC-32."""

    key: str
    file: str
    offset: int
    length: int
    checksum: int


class Chunk(NamedTuple):
    """A block of a tensor. Of its offsets, only that of the sharded axis can be above 0."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]


class Contents(NamedTuple):
    subfolder: str
    tensors: dict[str, int]  # each tensor's position in `chunkings`; tensors that are cut alike have the same
    chunkings: list[Chunking]
    tables: list[list[int]]  # three lists by rank: the offsets, the lengths and the CRC-32s of the tables
    # The end of each block of torch's index, and the file's CRC-32 up to there. So each rank can check other blocks.
    blocks: Sequence[Sequence[int]] = ()

    @classmethod
    def of(cls, subfolder: str, chunkings: Mapping[str, Chunking], tables: list[list[int]]) -> Self:
        distinct = {id(each): each for each in chunkings.values()}
        positions = {identity: position for position, identity in enumerate(distinct)}
        tensors = {key: positions[id(each)] for key, each in chunkings.items()}
        return cls(subfolder, tensors, list(distinct.values()), tables)

    def chunking(self, key: str) -> Chunking:
        return self.chunkings[self.tensors[key]]


def data_file(subfolder: str, rank: int) -> str:
    return f"{subfolder}/__{rank}_0.distcp"


def number_keys(tensor_keys: Iterable[str]) -> dict[str, int]:
    """Returns the number under which each key appears in the tables."""
    return {key: number for number, key in enumerate(tensor_keys)} | {SKELETON: -1}


def make_table(entries: Iterable[tuple[Entry, Sequence[int]]], numbers: Mapping[str, int]) -> np.ndarray:
    """Returns the sorted rows for a file's entries, each of which comes with its chunk's offsets."""
    rows = [(numbers[each.key], sum(offsets), each.offset, each.length, each.checksum) for each, offsets in entries]
    return np.array(sorted(rows), ROW)


def encode(torch_index: Sequence[bytes | memoryview], contents: Contents) -> bytes:
    """Returns the bytes of `.metadata` that follow the buffers of torch's index."""
    blocks = [(0, 0)]
    for buffer in torch_index:
        for start in range(0, len(buffer), _BLOCK_BYTES):
            block, (end, checksum) = buffer[start : start + _BLOCK_BYTES], blocks[-1]
            blocks.append((end + len(block), zlib.crc32(block, checksum)))
    end, checksum = blocks[-1]
    fields = dict(zip(contents._fields, contents._replace(blocks=blocks)))
    text = json.dumps(fields, separators=(",", ":")).encode() + _POINTER % end
    return text + _CHECKSUM % zlib.crc32(text, checksum)


def decode(tail: bytes) -> Contents:
    """Returns the contents from the bytes that `encode` gave."""
    fields = json.loads(tail[:-FOOTER_BYTES])
    verify(tail, fields["blocks"][-1][1])
    fields["chunkings"] = [Chunking(*each) for each in fields["chunkings"]]
    return Contents(*(fields[name] for name in Contents._fields))


def offset_of_contents(footer: bytes) -> int | None:
    """Reads the offset from the file's last `FOOTER_BYTES`. Returns None for an earlier release, which wrote none."""
    found = re.match(rb"\nlightning_mp contents ([0-9a-f]{16})", footer)
    return None if found is None else int(found[1], 16)


def has_checksum(tail: bytes) -> bool:
    """Returns whether a file with these last bytes ends with our checksum, which shows that we wrote it."""
    return tail[-_CHECKSUM_BYTES:-8] == (_CHECKSUM % 0)[:-8]


def verify(tail: bytes, crc_before: int = 0) -> None:
    """Raises unless the file's checksum is right. `crc_before` is the CRC-32 of all bytes before `tail`."""
    if tail[-_CHECKSUM_BYTES:] != _CHECKSUM % zlib.crc32(tail[:-_CHECKSUM_BYTES], crc_before):
        raise ValueError("its checksum is wrong")
