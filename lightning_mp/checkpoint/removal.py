"""Tells which files in a sharded checkpoint's folder are ours, and removes only those.

A save keeps the draft of its index in its own subfolder, and commits by moving that draft out. So a subfolder without a
live draft that the index does not name can never be needed again, however many jobs save to the folder at once.
"""

import os
import posixpath
import re
from contextlib import suppress
from typing import Any

import fsspec
from fsspec import AbstractFileSystem

from lightning_mp.checkpoint import drafts, index, parts, storage

_SUBFOLDER, _PART = re.compile("data-[0-9a-f]{8}"), re.compile(r"__\d+_0\.distcp")


def is_data(name: str) -> bool:
    """Whether a save's subfolder could have this name. So could a folder of the user's that is named after a date."""
    return _SUBFOLDER.fullmatch(name) is not None


def _saves_in(files: AbstractFileSystem, root: str, but: str | None = None) -> dict[str, list[str]]:
    """The paths of the files that saves have written, by subfolder. One with an index of its own is another tool's."""
    found = {}
    for subfolder in (f"{root}/{name}" for name in storage.names_in(files, root) if is_data(name) and name != but):
        with suppress(FileNotFoundError, NotADirectoryError):
            names = [] if files.info(subfolder).get("islink") else storage.names_in(files, subfolder)
            ours = [name for name in names if _PART.fullmatch(name) or drafts.is_draft(name, index.NAME)]
            if ours and index.NAME not in names:
                found[subfolder] = [f"{subfolder}/{name}" for name in ours]
    return found


def end_of_index(files: AbstractFileSystem, root: str) -> bytes | None:
    """Its last bytes, which hold its checksum and so tell it from another. None if there is no index."""
    storage.forget(files, name := f"{root}/{index.NAME}")
    if storage.kind(files, name) is None:
        return None
    if not storage.is_disk(files):
        return files.cat_file(name, start=max(files.info(name)["size"] - 2 * index.END_BYTES, 0))[-index.END_BYTES :]
    with open(name, "rb") as file:  # the size must be that of the open file, which another job may replace
        file.seek(max(file.seek(0, os.SEEK_END) - index.END_BYTES, 0))
        return file.read()


def holds_a_save(files: AbstractFileSystem, root: str) -> bool:
    """Whether lightning_mp has saved here. The index may be missing, damaged, or of a release that did not sign it."""
    return index.is_sealed(end_of_index(files, root) or b"") or bool(_saves_in(files, root))


def remove_unused_data(files: AbstractFileSystem, root: str, saved: str | None = None) -> None:
    """The data of replaced checkpoints, and of saves that stopped. `saved` is the subfolder that was just committed."""
    unused = {
        subfolder: paths
        for subfolder, paths in _saves_in(files, root, but=saved).items()
        if all(path.endswith(".distcp") or drafts.is_abandoned(files, path) for path in paths)
    }
    # The index is read last, since another save may commit at any time until it has ended.
    if unused and (saved or end_of_index(files, root) is not None):
        current = parts.Reader(root, files).read_contents().subfolder
        unused.pop(f"{root}/{current}", None)
    for subfolder, paths in unused.items():
        storage.remove_files(files, paths)
        storage.remove_if_empty(files, subfolder)
    storage.discard_abandoned_drafts(files, f"{root}/{index.NAME}")


def remove(path: Any) -> None:
    """The index goes first, so that a folder that is half removed does not pass for a checkpoint."""
    files, root = fsspec.core.url_to_fs(str(path))
    if storage.is_link(files, root) or files.info(root).get("islink"):
        os.remove(root)
        return
    if holds_a_save(files, root):
        storage.remove_files(files, [f"{root}/{index.NAME}"])
        remove_unused_data(files, root)
    if left := storage.remove_if_empty(files, root):
        raise OSError(f"{posixpath.join(root, min(left))} is no part of the checkpoint, so it stays")
