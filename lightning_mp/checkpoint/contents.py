"""Finds a tensor's chunks in a sharded checkpoint, without reading what describes the other ranks' chunks.

The contents, at the end of `.metadata`, say how each tensor is cut into chunks and which rank wrote each. Tensors that
are cut alike share one record. Each rank's file ends with a table that says where in that file its chunks are.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from torch.distributed.checkpoint.metadata import MetadataIndex

from lightning_mp.checkpoint.index import REST, Chunk, Entry
from lightning_mp.params.layout import Chunking

# A row of a table. The rest of the checkpoint has the tensor number -1, and `start` is along the tensor's cut axis.
_ROW = np.dtype([(name, "<i8") for name in ("tensor", "start", "offset", "length", "checksum")])


def file_of(subfolder: str, rank: int) -> str:
    return f"{subfolder}/__{rank}_0.distcp"


def table(entries: Iterable[tuple[Entry, Chunk | None]], numbers: Mapping[str, int]) -> bytes:
    """The end of the file that has these entries. Of a chunk's offsets, only that of the cut axis can be above 0."""
    rows = [
        (*((-1, 0) if chunk is None else (numbers[entry.key], sum(chunk.offsets))), *entry[2:])
        for entry, chunk in entries
    ]
    return np.array(sorted(rows), _ROW).tobytes()


def describe(subfolder: str, chunkings: Mapping[str, Chunking], tables: list[list[int]]) -> dict[str, Any]:
    """The contents. `tables` has three lists: the offset, the length and the CRC-32 of each rank's table."""
    distinct = {id(each): each for each in chunkings.values()}
    places = {identity: place for place, identity in enumerate(distinct)}
    tensors = {key: places[id(each)] for key, each in chunkings.items()}
    return {"subfolder": subfolder, "tensors": tensors, "chunkings": list(distinct.values()), "tables": tables}


class Contents:
    """`read` returns an entry's checked bytes. A file's table is read when the first of its chunks is looked up."""

    def __init__(self, described: dict[str, Any], read: Callable[[Entry], bytes]) -> None:
        self._described, self._read = described, read
        self._keys = [*described["tensors"], REST]
        self._numbers = {key: number for number, key in enumerate(described["tensors"])} | {REST: -1}
        self._tables: dict[int, np.ndarray] = {}
        self.blocks: list[list[int]] = described["blocks"]  # see `index.ending`
        self.subfolder: str = described["subfolder"]

    def __contains__(self, key: str) -> bool:
        return key in self._numbers

    def chunking(self, key: str) -> Chunking:
        return Chunking(*self._described["chunkings"][self._described["tensors"][key]])

    def entry(self, key: str, chunk: int) -> Entry:
        """That of a tensor's chunk with this number, or of `REST`."""
        writer, start = 0, 0
        if key != REST:
            _, edges, writers = self.chunking(key)
            writer, start = writers[chunk], edges[chunk]
        rows, number = self._table(writer), self._numbers[key]
        rows = rows[slice(*rows["tensor"].searchsorted([number, number + 1]))]
        return self._entry(writer, rows[rows["start"] == start].item())

    def share(self, rank: int, ranks: int) -> Iterator[Entry]:
        """The entries that one of `ranks` ranks checks. On the mesh that wrote them, they are its own."""
        lengths = self._described["tables"][1]
        for writer in range(rank, len(lengths), ranks):
            if lengths[writer]:
                yield from (self._entry(writer, row) for row in self._table(writer).tolist())

    def _entry(self, writer: int, row: tuple[int, int, int, int, int]) -> Entry:
        return Entry(self._keys[row[0]], file_of(self.subfolder, writer), *row[2:])

    def _table(self, writer: int) -> np.ndarray:
        if writer not in self._tables:
            place = (column[writer] for column in self._described["tables"])
            entry = Entry("its table", file_of(self.subfolder, writer), *place)
            self._tables[writer] = np.frombuffer(self._read(entry), _ROW)
        return self._tables[writer]


class TorchContents:
    """The same answers from torch's whole index, for a folder of an earlier release, which has nothing else."""

    blocks: list[list[int]] = []  # decoding the index has checked it

    def __init__(self, index: Any) -> None:
        self._tensors, self._places = index.state_dict_metadata, index.storage_data
        self._checksums = getattr(index, "checksums", None)
        for tensor in self._tensors.values():
            getattr(tensor, "chunks", []).sort(key=lambda chunk: chunk.offsets)

    @property
    def subfolder(self) -> str:
        return self.entry(REST, 0).file.partition("/")[0]

    def __contains__(self, key: str) -> bool:
        return key in self._tensors

    def chunking(self, key: str) -> Chunking:
        chunks, shape = self._tensors[key].chunks, self._tensors[key].size or (1,)
        axis = next((axis for axis, offset in enumerate(chunks[-1].offsets) if offset), 0)
        return Chunking(axis, [*(sum(chunk.offsets) for chunk in chunks), shape[axis]], [])

    def entry(self, key: str, chunk: int) -> Entry:
        return self._entry(MetadataIndex(key, None if key == REST else self._tensors[key].chunks[chunk].offsets))

    def share(self, rank: int, ranks: int) -> Iterator[Entry]:
        files = sorted({place.relative_path for place in self._places.values()}, key=lambda name: (len(name), name))
        mine = set(files[rank::ranks])
        return (self._entry(key) for key, place in self._places.items() if place.relative_path in mine)

    def _entry(self, key: MetadataIndex) -> Entry:
        place, checksum = self._places[key], None if self._checksums is None else self._checksums[key]
        return Entry(key.fqn, place.relative_path, place.offset, place.length, checksum)


AnyContents = Contents | TorchContents
