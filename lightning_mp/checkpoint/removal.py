"""Determines which files in a sharded checkpoint's folder are ours, and removes only those.

A save keeps the draft of its index in its own subfolder, and commits by moving that draft out. So a subfolder can be
removed if it has no draft that is still being written and the index does not name it. That holds however many jobs
save to the folder at once.
"""

import os
import posixpath
from contextlib import suppress
from typing import Any

from fsspec import AbstractFileSystem

from lightning_mp.checkpoint import drafts, index, parts, storage


def _saved_files(fs: AbstractFileSystem, root: str, skip: str | None = None) -> dict[str, list[str]]:
    """Returns the paths of the files that our saves have written, by subfolder, except for the subfolder `skip`.

    A subfolder's name proves nothing: the user's may be named after a date. One with its own index is another tool's.
    """
    found = {}
    candidates = filter(index.SUBFOLDER.fullmatch, storage.names_in(fs, root))
    for subfolder in (f"{root}/{name}" for name in candidates if name != skip):
        with suppress(FileNotFoundError, NotADirectoryError):
            names = [] if fs.info(subfolder).get("islink") else storage.names_in(fs, subfolder)
            ours = [name for name in names if index.DATA_FILE.fullmatch(name) or drafts.is_draft(name, index.NAME)]
            if ours and index.NAME not in names:
                found[subfolder] = [f"{subfolder}/{name}" for name in ours]
    return found


def index_footer(fs: AbstractFileSystem, root: str) -> bytes | None:
    """Returns the last bytes of `.metadata`, whose checksum tells it from another. Returns None if it is missing."""
    storage.invalidate(fs, name := f"{root}/{index.NAME}")
    if storage.kind(fs, name) is None:
        return None
    if not storage.is_disk(fs):
        start = max(fs.info(name)["size"] - 2 * index.FOOTER_BYTES, 0)
        return fs.cat_file(name, start=start)[-index.FOOTER_BYTES :]
    with open(name, "rb") as file:  # Take the size from the open file, since another job may replace it.
        file.seek(max(file.seek(0, os.SEEK_END) - index.FOOTER_BYTES, 0))
        return file.read()


def holds_a_save(fs: AbstractFileSystem, root: str) -> bool:
    """Returns whether we have saved here, even if the index is missing, damaged or of the first release."""
    return index.has_checksum(index_footer(fs, root) or b"") or bool(_saved_files(fs, root))


def remove_unused_data(fs: AbstractFileSystem, root: str, committed: str | None = None) -> None:
    """Removes the data of replaced checkpoints and of saves that stopped. `committed` is this save's subfolder."""
    unused = {
        subfolder: paths
        for subfolder, paths in _saved_files(fs, root, skip=committed).items()
        if all(path.endswith(".distcp") or drafts.is_abandoned(fs, path) for path in paths)
    }
    # The index is read last, since another save may commit at any time until it has ended.
    if unused and (committed or index_footer(fs, root) is not None):
        current = parts.Reader(root, fs).contents.subfolder
        unused.pop(f"{root}/{current}", None)
    for subfolder, paths in unused.items():
        storage.remove_files(fs, paths)
        storage.remove_if_empty(fs, subfolder)
    storage.discard_abandoned_drafts(fs, f"{root}/{index.NAME}")


def remove(path: Any) -> None:
    """Removes a sharded checkpoint, its index first, so that a half-removed folder does not look like a checkpoint."""
    fs, root = storage.resolve(path)
    if storage.is_link(fs, root) or fs.info(root).get("islink"):
        os.remove(root)
        return
    if holds_a_save(fs, root):
        storage.remove_files(fs, [f"{root}/{index.NAME}"])
        remove_unused_data(fs, root)
    if left := storage.remove_if_empty(fs, root):
        raise OSError(f"{posixpath.join(root, min(left))} is no part of the checkpoint, so it stays")
