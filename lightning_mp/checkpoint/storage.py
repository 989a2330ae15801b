"""File operations, on a local disk or through fsspec, that lose no data whichever single call fails.

fsspec's `exists`, `isdir` and `isfile` return False on any error, so nothing here relies on them.
"""

import glob
import os
import posixpath
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

import fsspec
from fsspec import AbstractFileSystem
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.local import LocalFileSystem

from lightning_mp.checkpoint import drafts


def resolve(path: Any, **storage_options: Any) -> tuple[AbstractFileSystem, str]:
    """Returns the file system of a path or URL, and the path within it."""
    return fsspec.core.url_to_fs(str(path), **storage_options)


def kind(fs: AbstractFileSystem, path: str) -> str | None:
    """Returns "file", "directory", "other", or None if nothing is at `path`. A failed call raises."""
    try:
        return fs.info(path)["type"]
    except (FileNotFoundError, NotADirectoryError):
        return None


def names_in(fs: AbstractFileSystem, folder: str) -> list[str]:
    if is_disk(fs):  # fsspec would stat every file.
        return os.listdir(folder)
    return [posixpath.basename(entry.rstrip("/")) for entry in fs.ls(folder, detail=False)]


def check_size(fs: AbstractFileSystem, path: str, size: int) -> None:
    """Raises unless the file that was just written has `size` bytes."""
    fs.invalidate_cache()
    if fs.info(path)["size"] != size:
        raise OSError(f"{posixpath.basename(path)} was not written completely")


def is_disk(fs: AbstractFileSystem) -> bool:
    return type(fs) is LocalFileSystem


def is_link(fs: AbstractFileSystem, path: str) -> bool:
    try:
        return is_disk(fs) and stat.S_ISLNK(os.lstat(path).st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return False


@contextmanager
def creating(fs: AbstractFileSystem, path: str) -> Iterator[IO[bytes]]:
    """Yields a new file, and syncs it to the disk when the block ends."""
    fs.makedirs(posixpath.dirname(path), exist_ok=True)
    with fs.open(path, "wb") as file:
        yield file
        if is_disk(fs):
            file.flush()
            os.fsync(file.fileno())


@contextmanager
def replacing(fs: AbstractFileSystem, path: str) -> Iterator[IO[bytes]]:
    """Yields a draft that replaces `path` when the block ends. Of concurrent writers, the last to finish wins."""
    if kind(fs, path) == "directory":
        raise IsADirectoryError("it is a folder; choose another name, or set sharded_checkpoint=True")
    if is_disk(fs):  # Free their space first.
        discard_abandoned_drafts(fs, path)
    with drafts.writer() as writer:
        draft = drafts.beside(path, writer)
        try:
            with creating(fs, draft) as file:
                yield file
            if is_disk(fs):
                move(fs, draft, path)
                return
        except BaseException:
            discard(fs, draft)
            raise
        # If this fails the draft stays. A remote move may be a copy, so the draft may be the only complete file.
        move(fs, draft, path)
    discard_abandoned_drafts(fs, path)


def write_text(path: str | os.PathLike, text: str) -> None:
    """Replaces a local file atomically."""
    with replacing(LocalFileSystem(), os.path.realpath(path)) as file:
        file.write(text.encode())


def move(fs: AbstractFileSystem, draft: str, path: str) -> None:
    if is_disk(fs):
        os.replace(draft, path)
    else:
        fs.mv(draft, path)
        invalidate(fs, path)
    sync_folder(fs, posixpath.dirname(path))


def invalidate(fs: AbstractFileSystem, path: str) -> None:
    """Drops fsspec's cached listings, and the `simplecache::` copy of a file that may have been replaced."""
    fs.invalidate_cache()
    if isinstance(fs, CachingFileSystem):
        with suppress(FileNotFoundError):
            os.remove(os.path.join(fs.storage[-1], fs.hash_name(path)))


def relink(link: str, target: str) -> None:
    """Points a local symbolic link at `target` atomically."""
    if os.path.isdir(link) and not os.path.islink(link):
        raise IsADirectoryError("it is a folder with files that are no part of a checkpoint; move them elsewhere")
    discard_abandoned_drafts(LocalFileSystem(), os.path.abspath(link))
    with drafts.writer() as writer:
        draft = drafts.beside(link, writer)
        try:
            os.symlink(os.path.relpath(target, os.path.dirname(link)), draft)
        except OSError:  # Lightning also copies on a file system without links.
            shutil.copy(target, draft)
        os.replace(draft, link)


def replace_link(link: str, folder: str) -> None:
    """Replaces a symbolic link with a local folder. That takes two calls, so a failure restores the link."""
    target = os.readlink(link)
    try:
        os.remove(link)
        os.rename(folder, link)
    except BaseException:
        with suppress(FileExistsError):
            os.symlink(target, link)
        raise
    sync_folder(LocalFileSystem(), os.path.dirname(link))


def sync_folder(fs: AbstractFileSystem, folder: str) -> None:
    """Syncs a folder's new names to the disk, if the file system can, so that older data can be removed."""
    if is_disk(fs):
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def remove_files(fs: AbstractFileSystem, paths: list[str]) -> None:
    """Removes the files. At a URL `rm` needs the fewest requests, but it reads a name with brackets as a glob."""
    if not is_disk(fs) and not any(map(glob.has_magic, paths)):
        with suppress(FileNotFoundError):
            return fs.rm(paths)
    for path in paths:
        with suppress(FileNotFoundError):  # Another job has removed it.
            fs.rm_file(path)


def remove_if_empty(fs: AbstractFileSystem, folder: str) -> list[str]:
    """Removes the folder if it is empty, and otherwise returns the names in it."""
    fs.invalidate_cache()
    with suppress(FileNotFoundError):  # An object store has no empty folders.
        if names := names_in(fs, folder):
            return names
        fs.rmdir(folder)
    return []


def discard(fs: AbstractFileSystem, path: str) -> None:
    """Removes a draft or a save's own subfolder. Errors are ignored, since a leftover only takes up space."""
    with suppress(Exception):  # Remote file systems have their own exception classes.
        if is_link(fs, path):
            os.remove(path)
        else:
            fs.rm(path, recursive=True)


def discard_abandoned_drafts(fs: AbstractFileSystem, path: str) -> None:
    folder, target = posixpath.split(path)
    with suppress(Exception):  # The next save tries again.
        for name in names_in(fs, folder):
            if drafts.is_draft(name, target) and drafts.is_abandoned(fs, f"{folder}/{name}"):
                discard(fs, f"{folder}/{name}")
