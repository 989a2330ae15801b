"""The files of a sharded checkpoint's data, one for each rank: `torch.save`d entries, and then a table of them."""

import io
import mmap
import os
import shutil
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any

import fsspec
import torch
from torch import Tensor

from lightning_mp._compat.distributed_checkpoint import entry_in
from lightning_mp.checkpoint import contents, fragments, index, storage
from lightning_mp.checkpoint.index import Chunk, Entry
from lightning_mp.checkpoint.memory import is_out_of_memory

_BLOCK_BYTES = 1 << 20

Value = tuple[str, Chunk | None, Any]  # a key, and a chunk of that tensor or else the rest of the checkpoint


def write(
    files: fsspec.AbstractFileSystem, root: str, name: str, values: Sequence[Value], numbers: Mapping[str, int]
) -> tuple[bytes, tuple[int, int, int]]:
    """Returns the file's fragment of torch's index, and the offset, the length and the CRC-32 of its table."""
    entries, offset = [], 0
    with storage.creating(files, f"{root}/{name}") as file:
        for key, chunk, value in values:
            buffer = io.BytesIO()
            torch.save(_compact(value) if isinstance(value, Tensor) else value, buffer)
            content = buffer.getvalue()
            file.write(content)
            entries.append((Entry(key, name, offset, len(content), zlib.crc32(content)), chunk))
            offset += len(content)
        file.write(table := contents.table(entries, numbers))
    files.invalidate_cache()
    if files.info(f"{root}/{name}")["size"] != offset + len(table):
        raise OSError(f"{name} did not arrive whole")
    return fragments.fragment(name, entries, numbers), (offset, len(table), zlib.crc32(table))


def _compact(tensor: Tensor) -> Tensor:
    """`torch.save` writes all of a view's storage."""
    tensor = tensor.cpu()
    return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()


class Reader:
    """Reads a folder's entries, at a URL by their ranges. Any damage is an error that names the file."""

    def __init__(self, path: Any, files: fsspec.AbstractFileSystem | None = None) -> None:
        self._path = path
        self._files, self._root = fsspec.core.url_to_fs(str(path)) if files is None else (files, path)
        if storage.is_disk(self._files):
            self._root = os.path.realpath(self._root)  # a link may move on while entries are still to be read
        self._kept = _Copies()

    def read_contents(self) -> contents.AnyContents:
        storage.forget(self._files, name := f"{self._root}/{index.NAME}")  # another rank may have saved here meanwhile
        if storage.kind(self._files, name) is None:
            raise FileNotFoundError(
                f"{self._path} is a folder without {index.NAME}: no checkpoint, or one whose save did not finish."
            )
        with self._blaming(index.NAME):
            size = self._files.info(name)["size"]
            end = self._fetch(index.NAME, max(size - index.END_BYTES, 0), size)
            start = index.start_of_contents(end)
            tail = self._fetch(index.NAME, start or 0, size - len(end)) + end
            if start is None:
                return contents.TorchContents(index.decode(tail))
            return contents.Contents(index.decode_contents(tail), self._read)

    def check_index(self, blocks: Sequence[Sequence[int]], rank: int, ranks: int) -> None:
        """Check this rank's share of torch's index, which nothing here decodes."""
        with self._blaming(index.NAME):
            for (start, before), (stop, after) in zip(blocks[rank::ranks], blocks[rank + 1 :: ranks]):
                if zlib.crc32(self._fetch(index.NAME, start, stop), before) != after:
                    raise ValueError("its checksum is wrong")

    def check(self, entries: Iterable[Entry]) -> None:
        """Check entries that may be loaded later. Those of a URL are kept on disk, so that they are fetched once."""
        for entry in entries:
            with self._checked(entry) as file:
                if isinstance(file, io.BytesIO):
                    self._kept.add(entry, file.getvalue())

    def load(self, entry: Entry, weights_only: bool | None = True) -> Any:
        with self._checked(entry) as file:
            return torch.load(file, "cpu", weights_only=weights_only)

    def _read(self, entry: Entry) -> bytes:
        with self._checked(entry) as file:
            return file.read(entry.length)

    def _fetch(self, name: str, start: int, stop: int) -> bytes:
        content = self._files.cat_file(f"{self._root}/{name}", start=start, end=stop) if start < stop else b""
        if len(content) != stop - start:
            raise EOFError("it is too short")
        return content

    @contextmanager
    def _checked(self, entry: Entry) -> Iterator[IO[bytes]]:
        """The entry's bytes, once they have passed their checksum. On a disk they are never all in memory."""
        with ExitStack() as stack:
            with self._blaming(entry.file):
                if storage.is_disk(self._files):
                    file = entry_in(stack.enter_context(self._files.open(f"{self._root}/{entry.file}", "rb")), entry)
                else:
                    stop = entry.offset + entry.length
                    file = io.BytesIO(self._kept.get(entry) or self._fetch(entry.file, entry.offset, stop))
                if not (_zip_is_intact(file) if entry.checksum is None else _crc32(file, entry) == entry.checksum):
                    raise ValueError(f"the checksum of {entry.key} is wrong")
                file.seek(0)
            yield file

    @contextmanager
    def _blaming(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a damaged pickle or zip file can raise anything
            if is_out_of_memory(error):
                raise
            if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
                raise OSError(f"Could not read {name} of {self._path} ({error}).") from error
            reason = str(error).partition("\n")[0][:160] or type(error).__name__
            raise RuntimeError(
                f"{self._path} is truncated or damaged in {name}: {reason}. Use an earlier one."
            ) from error


class _Copies:
    """Entries in a temporary file, which has no name and goes with this object. It takes half the free room at most."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._offsets: dict[Entry, int] = {}

    def add(self, entry: Entry, content: bytes) -> None:
        with suppress(OSError):  # then the entry is fetched again
            if self._file is None:
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            offset, free = self._file.tell(), shutil.disk_usage(tempfile.gettempdir()).free
            if free > offset + 2 * len(content) and self._file.write(content) == len(content):
                self._offsets[entry] = offset

    def get(self, entry: Entry) -> bytes | None:
        if self._file is None or entry not in self._offsets:
            return None
        with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:  # forks share the file's position
            return mapped[self._offsets[entry] : self._offsets[entry] + entry.length]


def _crc32(file: IO[bytes], entry: Entry) -> int:
    checksum = 0
    for start in range(0, entry.length, _BLOCK_BYTES):
        wanted = min(_BLOCK_BYTES, entry.length - start)
        if len(block := file.read(wanted)) < wanted:
            raise EOFError("it is too short")
        checksum = zlib.crc32(block, checksum)
    return checksum


def _zip_is_intact(file: IO[bytes]) -> bool:
    """For folders without checksums. An entry is a zip file, whose own are zero if torch was told to leave them out."""
    with zipfile.ZipFile(io.BytesIO(file.read())) as archive:
        return not any(member.CRC for member in archive.infolist()) or archive.testzip() is None
