"""Calls to a file system, local or fsspec's, that are safe when any one of them fails.

fsspec's `exists`, `isdir` and `isfile` answer False on any error, so nothing here relies on them.
"""

import glob
import os
import posixpath
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from fsspec import AbstractFileSystem
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.local import LocalFileSystem

from lightning_mp.checkpoint import drafts


def kind(files: AbstractFileSystem, path: str) -> str | None:
    """What is there: "file", "directory", "other" or None. A failed call raises."""
    try:
        return files.info(path)["type"]
    except (FileNotFoundError, NotADirectoryError):
        return None


def names_in(files: AbstractFileSystem, folder: str) -> list[str]:
    if is_disk(files):  # fsspec would look at each file in turn
        return os.listdir(folder)
    return [posixpath.basename(entry.rstrip("/")) for entry in files.ls(folder, detail=False)]


def count_in(files: AbstractFileSystem, folder: str, suffix: str) -> int:
    """How many names in the folder end so."""
    return "\0".join([*names_in(files, folder), ""]).count(f"{suffix}\0")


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


@contextmanager
def replacing(files: AbstractFileSystem, path: str) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is complete. Of several writers at once, the last one wins."""
    if kind(files, path) == "directory":
        raise IsADirectoryError("it is a folder; choose another name, or set sharded_checkpoint=True")
    if is_disk(files):  # to make room
        discard_abandoned_drafts(files, path)
    with drafts.writer() as writer:
        draft = drafts.beside(path, writer)
        try:
            with creating(files, draft) as file:
                yield file
            if is_disk(files):
                move(files, draft, path)
                return
        except BaseException:
            discard(files, draft)
            raise
        # If this fails the draft stays: where moving means copying, it may be the only whole copy.
        move(files, draft, path)
    discard_abandoned_drafts(files, path)


def write_text(path: str | os.PathLike, text: str) -> None:
    """Replace a local file in one step."""
    with replacing(LocalFileSystem(), os.path.realpath(path)) as file:
        file.write(text.encode())


def move(files: AbstractFileSystem, draft: str, path: str) -> None:
    if is_disk(files):
        os.replace(draft, path)
    else:
        files.mv(draft, path)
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
    if os.path.isdir(link) and not os.path.islink(link):
        raise IsADirectoryError("it is a folder with files that are no part of a checkpoint; move them elsewhere")
    discard_abandoned_drafts(LocalFileSystem(), os.path.abspath(link))
    with drafts.writer() as writer:
        draft = drafts.beside(link, writer)
        try:
            os.symlink(os.path.relpath(target, os.path.dirname(link)), draft)
        except OSError:  # as Lightning does where there are no links
            shutil.copy(target, draft)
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


def remove_files(files: AbstractFileSystem, paths: list[str]) -> None:
    """At a URL `rm` needs the fewest requests, but it takes a name with brackets for a pattern."""
    if not is_disk(files) and not any(map(glob.has_magic, paths)):
        with suppress(FileNotFoundError):
            return files.rm(paths)
    for path in paths:
        with suppress(FileNotFoundError):  # another job was first
            files.rm_file(path)


def remove_if_empty(files: AbstractFileSystem, folder: str) -> list[str]:
    """Returns the names that keep the folder from being removed."""
    files.invalidate_cache()
    with suppress(FileNotFoundError):  # an object store has no empty folders
        if names := names_in(files, folder):
            return names
        files.rmdir(folder)
    return []


def discard(files: AbstractFileSystem, path: str) -> None:
    """Remove a draft, or all that one save has written. If that fails it only takes up room."""
    with suppress(Exception):  # remote file systems raise their own kinds
        if is_link(files, path):
            os.remove(path)
        else:
            files.rm(path, recursive=True)


def discard_abandoned_drafts(files: AbstractFileSystem, path: str) -> None:
    folder, target = posixpath.split(path)
    with suppress(Exception):  # the next save tries again
        for name in names_in(files, folder):
            if drafts.is_draft(name, target) and drafts.is_abandoned(files, f"{folder}/{name}"):
                discard(files, f"{folder}/{name}")
