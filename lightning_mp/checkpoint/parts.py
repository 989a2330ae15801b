"""The files of a sharded checkpoint's data, one for each rank: `torch.save`d entries, one after the other."""

import io
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any

import fsspec
import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex

from lightning_mp._compat.distributed_checkpoint import StorageInfo, entry_in
from lightning_mp.checkpoint import index, storage

_BLOCK_BYTES = 1 << 20

Written = dict[MetadataIndex, tuple[StorageInfo, int]]  # each entry's place and CRC-32


def write(files: fsspec.AbstractFileSystem, root: str, name: str, entries: Mapping[MetadataIndex, Any]) -> Written:
    written: Written = {}
    offset = 0
    with storage.creating(files, f"{root}/{name}") as file:
        for key, value in entries.items():
            buffer = io.BytesIO()
            torch.save(_compact(value) if isinstance(value, Tensor) else value, buffer)
            content = buffer.getvalue()
            file.write(content)
            written[key] = StorageInfo(name, offset, len(content)), zlib.crc32(content)
            offset += len(content)
    return written


def _compact(tensor: Tensor) -> Tensor:
    """`torch.save` writes all of a view's storage."""
    tensor = tensor.cpu()
    return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()


def sizes(places: Mapping[Any, StorageInfo]) -> dict[str, int]:
    """The bytes that each file must have."""
    ends: dict[str, int] = {}
    for place in places.values():
        ends[place.relative_path] = max(ends.get(place.relative_path, 0), place.offset + place.length)
    return ends


class Reader:
    """Reads entries. Any damage is an error that names the file."""

    def __init__(self, path: Any) -> None:
        self._path = path
        self._files, self._root = fsspec.core.url_to_fs(str(path))
        if storage.is_disk(self._files):
            self._root = os.path.realpath(self._root)  # a link may move on while entries are still to be read
        storage.forget(self._files, f"{self._root}/{index.NAME}")  # another rank may have saved here meanwhile
        if storage.kind(self._files, f"{self._root}/{index.NAME}") is None:
            raise FileNotFoundError(
                f"{path} is a folder without {index.NAME}: no checkpoint, or one whose save did not finish."
            )
        content = self._files.cat_file(f"{self._root}/{index.NAME}")
        with self.blaming(index.NAME):
            self.index = index.decode(content)
            needed = sizes(self.index.storage_data)
        for name, size in needed.items():
            with self.blaming(name):
                if self._files.info(f"{self._root}/{name}")["size"] < size:
                    raise EOFError("it is too short")

    @contextmanager
    def blaming(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a damaged pickle or zip file can raise anything
            if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
                raise OSError(f"Could not read {name} of {self._path} ({error}).") from error
            reason = str(error).partition("\n")[0][:160] or type(error).__name__
            raise RuntimeError(
                f"{self._path} is truncated or damaged in {name}: {reason}. Use an earlier one."
            ) from error

    @contextmanager
    def checked(self, key: MetadataIndex) -> Iterator[IO[bytes]]:
        """The entry's bytes, once they have passed their checksum."""
        with self.blaming(index.NAME):
            place = self.index.storage_data[key]
        with self._files.open(f"{self._root}/{place.relative_path}", "rb") as file:
            with self.blaming(place.relative_path):
                if hasattr(self.index, "checksums"):
                    intact = _crc32(file, place) == self.index.checksums[key]
                else:
                    intact = _zip_is_intact(file, place)
                if not intact:
                    raise ValueError(f"the checksum of {key.fqn} is wrong")
            yield entry_in(file, place)

    def load(self, key: MetadataIndex, weights_only: bool | None = True) -> Any:
        with self.checked(key) as entry:
            return torch.load(entry, "cpu", weights_only=weights_only)


def _crc32(file: IO[bytes], place: StorageInfo) -> int:
    file.seek(place.offset)
    checksum = 0
    for start in range(0, place.length, _BLOCK_BYTES):
        checksum = zlib.crc32(file.read(min(_BLOCK_BYTES, place.length - start)), checksum)
    return checksum


def _zip_is_intact(file: IO[bytes], place: StorageInfo) -> bool:
    """For folders without checksums. An entry is a zip file, whose own are zero if torch was told to leave them out."""
    file.seek(place.offset)
    with zipfile.ZipFile(io.BytesIO(file.read(place.length))) as archive:
        return not any(member.CRC for member in archive.infolist()) or archive.testzip() is None
