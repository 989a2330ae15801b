"""Calls to a file system, local or fsspec's, that are safe when any one of them fails.

fsspec's `exists`, `isdir` and `isfile` answer False on any error, so nothing here relies on them.
"""

import os
import posixpath
import shutil
import stat
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from fsspec import AbstractFileSystem
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.local import LocalFileSystem


def kind(files: AbstractFileSystem, path: str) -> str | None:
    """What is there: "file", "directory", "other" or None. A failed call raises."""
    try:
        return files.info(path)["type"]
    except (FileNotFoundError, NotADirectoryError):
        return None


def names_in(files: AbstractFileSystem, folder: str) -> list[str]:
    return [posixpath.basename(entry.rstrip("/")) for entry in files.ls(folder, detail=False)]


def count_in(files: AbstractFileSystem, folder: str, suffix: str) -> int:
    """How many names in the folder end so. On a disk it avoids fsspec, which would look at each file in turn."""
    names = os.listdir(folder) if is_disk(files) else files.ls(folder, detail=False)
    return "\0".join([*names, ""]).count(f"{suffix}\0")


def is_disk(files: AbstractFileSystem) -> bool:
    return type(files) is LocalFileSystem


def is_link(files: AbstractFileSystem, path: str) -> bool:
    try:
        return is_disk(files) and stat.S_ISLNK(os.lstat(path).st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return False


@contextmanager
def creating(files: AbstractFileSystem, path: str) -> Iterator[IO[bytes]]:
    """A new file, which is on the disk when the block ends."""
    files.makedirs(posixpath.dirname(path), exist_ok=True)
    with files.open(path, "wb") as file:
        yield file
        if is_disk(files):
            file.flush()
            os.fsync(file.fileno())


def _draft_of(path: str) -> str:
    """It has no part of the name in its own, by which Lightning could take it for a checkpoint."""
    folder, name = os.path.split(path)
    return posixpath.join(folder, f".unfinished-{zlib.crc32(os.fsencode(name)):08x}")


def draft_folder_of(path: str) -> str:
    return f"{_draft_of(path)}-folder"


@contextmanager
def replacing(files: AbstractFileSystem, path: str) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is complete."""
    if kind(files, path) == "directory":
        raise IsADirectoryError("it is a folder; choose another name, or set sharded_checkpoint=True")
    draft = _draft_of(path)
    try:
        with creating(files, draft) as file:
            yield file
        if is_disk(files):
            os.replace(draft, path)
    except BaseException:
        discard(files, draft)
        raise
    if not is_disk(files):
        files.mv(draft, path)  # if it fails the draft stays: where moving means copying, it may be the only whole copy
        forget(files, path)
    sync_folder(files, posixpath.dirname(path))


def forget(files: AbstractFileSystem, path: str) -> None:
    """Drop what fsspec remembers of a file that may have been replaced: listings, and the copy of `simplecache::`."""
    files.invalidate_cache()
    if isinstance(files, CachingFileSystem):
        with suppress(FileNotFoundError):
            os.remove(os.path.join(files.storage[-1], files.hash_name(path)))


def relink(link: str, target: str) -> None:
    """Point a local symbolic link at `target`, with no moment at which there is none."""
    draft = _draft_of(link)
    with suppress(FileNotFoundError):
        os.remove(draft)
    try:
        os.symlink(os.path.relpath(target, os.path.dirname(link)), draft)
    except OSError:  # as Lightning does where there are no links
        shutil.copy(target, draft)
    if os.path.isdir(link) and not os.path.islink(link):
        shutil.rmtree(link)
    os.replace(draft, link)


def replace_link(link: str, folder: str) -> None:
    """Move a local folder to where a symbolic link is. No one call does that, so a failure puts the link back."""
    target = os.readlink(link)
    try:
        os.remove(link)
        os.rename(folder, link)
    except BaseException:
        with suppress(FileExistsError):
            os.symlink(target, link)
        raise
    sync_folder(LocalFileSystem(), os.path.dirname(link))


def sync_folder(files: AbstractFileSystem, folder: str) -> None:
    """Get new names onto the disk before older data is removed. Not every file system can."""
    if is_disk(files):
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def discard(files: AbstractFileSystem, path: str) -> None:
    """Remove what no checkpoint needs. If that fails it only takes up room."""
    with suppress(Exception):  # remote file systems raise their own kinds
        files.rm(path, recursive=True)
