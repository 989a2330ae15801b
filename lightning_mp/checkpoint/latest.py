"""Finds the checkpoint to resume from, and skips the leftovers of saves that did not finish."""

import re
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from lightning_mp.checkpoint import index, removal, storage


def _committed_file(path: str) -> str | None:
    """Returns the file whose move into position completed the save, or None if the save did not finish."""
    fs, name = storage.resolve(path)
    kind = storage.kind(fs, name)
    if kind != "directory":
        return None if kind is None else name
    names = storage.names_in(fs, name)
    if index.NAME in names:
        return f"{name}/{index.NAME}"
    # A folder with only unknown files is a `CheckpointIO` plugin's. We cannot check it, so it counts as finished.
    is_empty = all(index.SUBFOLDER.fullmatch(each) or each.startswith(".") for each in names)
    return None if is_empty or removal.holds_a_save(fs, name) else name


def newest(paths: Iterable[str]) -> str | None:
    """Returns the most recently finished of the checkpoints at `paths`."""
    times: dict[str, datetime] = {}
    for path in sorted(paths):
        if (file := _committed_file(path)) is not None:
            times[path] = storage.resolve(path)[0].modified(file)
    return max(times, key=times.__getitem__, default=None)


def newest_requeued(root: Any) -> str | None:
    """Returns the finished `hpc_ckpt_<number>.ckpt` with the highest number."""
    fs, name = storage.resolve(root)
    if storage.kind(fs, name) != "directory":
        return None
    matches = filter(None, (re.fullmatch(r"hpc_ckpt_(\d+)\.ckpt", each) for each in storage.names_in(fs, name)))
    paths = (f"{str(root).rstrip('/')}/{match[0]}" for match in sorted(matches, key=lambda match: -int(match[1])))
    return next(filter(_committed_file, paths), None)
