"""Reads a sharded checkpoint (see `index.py` for its layout), and checks every byte that it reads."""

import io
import mmap
import os
import shutil
import tempfile
import weakref
import zipfile
import zlib
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any

import numpy as np
import torch
from fsspec import AbstractFileSystem
from torch import Tensor

from lightning_mp._compat.distributed_checkpoint import entry_in
from lightning_mp.checkpoint import errors, index, storage, torch_index
from lightning_mp.checkpoint.index import SKELETON, Contents, Entry
from lightning_mp.tensor.placement import Shard

_BLOCK_BYTES = 1 << 20


class Reader:
    """An open sharded checkpoint. Any damage that it meets is an error that names the file."""

    _root: str

    def __init__(self, path: Any, fs: AbstractFileSystem | None = None) -> None:
        self._path = path
        self._fs, self._root = storage.resolve(path) if fs is None else (fs, path)
        if storage.is_disk(self._fs):
            self._root = os.path.realpath(self._root)  # A link may get another target while tensors are still unread.
        self._downloads = _DownloadCache()
        self.contents, self._tables = self._read_contents()
        self._numbers = index.number_keys(self.contents.tensors)
        self._keys = list(self._numbers)  # The skeleton's is the last, so its number -1 finds it.

    def read_skeleton(self, weights_only: bool | None) -> Any:
        return self.load(self._find(SKELETON, 0, 0), weights_only)

    def read_tensor(self, key: str, like: Tensor, shard: Shard | None) -> Tensor:
        """Returns the full tensor or this rank's `shard` of it, and reads only the chunks that overlap that."""
        saved_axis, edges, writers = self.contents.chunking(key)
        if len(writers) == 1 and shard is None:
            return self.load(self._find(key, writers[0], 0))
        axis = saved_axis if shard is None else shard.axis % like.ndim
        ranges = [(0, edges[-1])] if shard is None else shard.cut.ranges_of(shard.group.rank)
        shape = like.shape if shard is None else shard.shape_of(like.shape, shard.group.rank)
        result = torch.empty(shape, dtype=like.dtype, device="cpu")
        # For each chunk: the views of `result` that it fills, and where along `axis` of the chunk each starts.
        copies: dict[int, list[tuple[Tensor, int]]] = defaultdict(list)
        for (start, stop), piece in zip(ranges, result.split([stop - start for start, stop in ranges] or 1, axis)):
            low, high = (start, stop) if axis == saved_axis else (0, edges[-1])
            for chunk in range(bisect_right(edges, low) - 1, bisect_left(edges, high)):
                first, last = max(low, edges[chunk]), min(high, edges[chunk + 1])
                target = piece.narrow(saved_axis, first - low, last - first)
                copies[chunk].append((target, first - edges[chunk] if axis == saved_axis else start))
        for chunk, targets in copies.items():
            source = self.load(self._find(key, writers[chunk], edges[chunk]))
            for target, start in targets:
                target.copy_(source.narrow(axis, start, target.shape[axis]))
        return result

    def load(self, entry: Entry, weights_only: bool | None = True) -> Any:
        with self._open(entry) as file:
            return torch.load(file, "cpu", weights_only=weights_only)

    def check_torch_index(self, rank: int, ranks: int) -> None:
        """Checks this rank's fraction of torch's index, without decoding it."""
        blocks = self.contents.blocks
        with errors.reading_folder(self._path, index.NAME):
            for (start, before), (stop, after) in zip(blocks[rank::ranks], blocks[rank + 1 :: ranks]):
                if zlib.crc32(self._fetch(index.NAME, start, stop), before) != after:
                    raise ValueError("its checksum is wrong")

    def check_data(self, rank: int, ranks: int) -> None:
        """Checks this rank's fraction of the data files. On the mesh that wrote them, that is its own file."""
        for writer in range(rank, len(self.contents.tables[0]), ranks):
            for row in self._table(writer).tolist():
                with self._open(entry := self._entry(writer, row)) as file:
                    if isinstance(file, io.BytesIO):  # It came from a URL, and may be loaded later.
                        self._downloads.add(entry, file.getvalue())

    def _read_contents(self) -> tuple[Contents, dict[int, np.ndarray]]:
        """Returns the contents, and the tables if the folder is of an earlier release, whose data files have none."""
        storage.invalidate(self._fs, name := f"{self._root}/{index.NAME}")  # Another rank may have saved here since.
        if storage.kind(self._fs, name) is None:
            raise FileNotFoundError(
                f"{self._path} is a folder without {index.NAME}: no checkpoint, or one whose save did not finish."
            )
        with errors.reading_folder(self._path, index.NAME):
            size = self._fs.info(name)["size"]
            footer = self._fetch(index.NAME, max(size - index.FOOTER_BYTES, 0), size)
            start = index.offset_of_contents(footer)
            tail = self._fetch(index.NAME, start or 0, size - len(footer)) + footer
            if start is not None:
                return index.decode(tail), {}
            decoded = torch_index.decode(tail)
            if SKELETON in decoded.state_dict_metadata:
                return torch_index.to_contents(decoded)
        raise ValueError(f"{self._path} was not written by lightning_mp. Convert it with the tool that wrote it.")

    def _find(self, key: str, writer: int, start: int) -> Entry:
        rows, number = self._table(writer), self._numbers[key]
        rows = rows[slice(*rows["tensor"].searchsorted([number, number + 1]))]
        return self._entry(writer, rows[rows["start"] == start].item())

    def _entry(self, writer: int, row: tuple[int, int, int, int, int]) -> Entry:
        return Entry(self._keys[row[0]], index.data_file(self.contents.subfolder, writer), *row[2:])

    def _table(self, writer: int) -> np.ndarray:
        if writer not in self._tables:
            offset, length, checksum = (column[writer] for column in self.contents.tables)
            if not length:  # That rank had nothing to write, and so has no file.
                return np.empty(0, index.ROW)
            entry = Entry("its table", index.data_file(self.contents.subfolder, writer), offset, length, checksum)
            with self._open(entry) as file:
                self._tables[writer] = np.frombuffer(file.read(length), index.ROW)
        return self._tables[writer]

    @contextmanager
    def _open(self, entry: Entry) -> Iterator[IO[bytes]]:
        """Checks an entry and yields it as a file. An entry on a local disk is never copied into memory for that."""
        with ExitStack() as stack:
            with errors.reading_folder(self._path, entry.file):
                if storage.is_disk(self._fs):
                    file = entry_in(stack.enter_context(self._fs.open(f"{self._root}/{entry.file}", "rb")), entry)
                else:
                    stop = entry.offset + entry.length
                    file = io.BytesIO(self._downloads.get(entry) or self._fetch(entry.file, entry.offset, stop))
                if not _is_intact(file, entry):
                    raise ValueError(f"the checksum of {entry.key} is wrong")
                file.seek(0)
            yield file

    def _fetch(self, name: str, start: int, stop: int) -> bytes:
        content = self._fs.cat_file(f"{self._root}/{name}", start=start, end=stop) if start < stop else b""
        if len(content) != stop - start:
            raise EOFError("it is too short")
        return content


def _is_intact(file: IO[bytes], entry: Entry) -> bool:
    if (
        entry.checksum == index.NO_CHECKSUM
    ):  # An entry is a zip file, which has CRCs unless torch was told to omit them.
        with zipfile.ZipFile(io.BytesIO(file.read())) as archive:
            return not any(member.CRC for member in archive.infolist()) or archive.testzip() is None
    checksum = 0
    for start in range(0, entry.length, _BLOCK_BYTES):
        wanted = min(_BLOCK_BYTES, entry.length - start)
        if len(block := file.read(wanted)) < wanted:
            raise EOFError("it is too short")
        checksum = zlib.crc32(block, checksum)
    return checksum == entry.checksum


class _DownloadCache:
    """Keeps checked entries in an unnamed temporary file, which takes at most half the free space."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._offsets: dict[Entry, int] = {}

    def add(self, entry: Entry, content: bytes) -> None:
        with suppress(OSError):  # An entry that is not kept is downloaded again.
            if self._file is None:
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            offset, free = self._file.tell(), shutil.disk_usage(tempfile.gettempdir()).free
            if free > offset + 2 * len(content) and self._file.write(content) == len(content):
                self._offsets[entry] = offset

    def get(self, entry: Entry) -> bytes | None:
        if self._file is None or entry not in self._offsets:
            return None
        # A `seek` would move the position that this process shares with its forks.
        with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            return mapped[self._offsets[entry] : self._offsets[entry] + entry.length]
