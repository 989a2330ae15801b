"""Finds the checkpoint to resume from, among the leftovers of saves that did not finish."""

import re
from collections.abc import Iterable
from datetime import datetime
from typing import Any

import fsspec

from lightning_mp.checkpoint import index, removal, storage


def _completed_by(path: str) -> str | None:
    """The file whose arrival completed the save, or None if it has not arrived."""
    files, name = fsspec.core.url_to_fs(path)
    kind = storage.kind(files, name)
    if kind != "directory":
        return None if kind is None else name
    names = storage.names_in(files, name)
    if index.NAME in names:
        return f"{name}/{index.NAME}"
    # A folder with only files of other kinds is a `CheckpointIO` plugin's, and not ours to judge.
    is_empty = all(removal.is_data(each) or each.startswith(".") for each in names)
    return None if is_empty or removal.holds_a_save(files, name) else name


def newest(paths: Iterable[str]) -> str | None:
    times: dict[str, datetime] = {}
    for path in sorted(paths):
        if (file := _completed_by(path)) is not None:
            times[path] = fsspec.core.url_to_fs(path)[0].modified(file)
    return max(times, key=times.__getitem__, default=None)


def newest_requeued(root: Any) -> str | None:
    """The finished `hpc_ckpt_<number>.ckpt` with the highest number."""
    files, name = fsspec.core.url_to_fs(str(root))
    if storage.kind(files, name) != "directory":
        return None
    matches = filter(None, (re.fullmatch(r"hpc_ckpt_(\d+)\.ckpt", each) for each in storage.names_in(files, name)))
    paths = (f"{str(root).rstrip('/')}/{match[0]}" for match in sorted(matches, key=lambda match: -int(match[1])))
    return next(filter(_completed_by, paths), None)
