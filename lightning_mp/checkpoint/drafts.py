"""Names drafts: the temporary files that a save writes and then moves to their final path.

A draft's name holds the host and process that write it, so that no job removes a draft that another is still writing.
"""

import os
import posixpath
import re
import secrets
import socket
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from fsspec import AbstractFileSystem

# `target` is the checksum of the final name. The drafts of earlier releases name no writer.
_NAME = re.compile(
    r"\.unfinished-(?P<target>[0-9a-f]{8})(-folder|-(?P<writer>(?P<host>[0-9a-f]{8})-(?P<pid>\d+)-[0-9a-f]{8}))?"
)
_LONGEST_SAVE_SECONDS = 24 * 3600
_active: set[str] = set()  # the writers of this process's running saves


def _checksum(text: str) -> str:
    return f"{zlib.crc32(os.fsencode(text)):08x}"


def _describe_host() -> str:
    """Identifies the processes that we can see. A host name may be the same on containers and cloned machines."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    return socket.gethostname()


_HOST = _checksum(_describe_host())


@contextmanager
def writer() -> Iterator[str]:
    """Yields a unique name for one save. Its drafts count as abandoned once the block or the process has ended."""
    _active.add(name := f"{_HOST}-{os.getpid()}-{secrets.token_hex(4)}")
    try:
        yield name
    finally:
        _active.remove(name)


def beside(path: str, writer: str) -> str:
    """Returns the path of a draft of `path`. It hides the final name, or Lightning could take it for a checkpoint."""
    folder, name = os.path.split(path)
    return posixpath.join(folder, f".unfinished-{_checksum(name)}-{writer}")


def is_draft(name: str, of: str) -> bool:
    found = _NAME.fullmatch(name)
    return found is not None and found["target"] == _checksum(of)


def is_abandoned(fs: AbstractFileSystem, draft: str) -> bool:
    """Returns whether the draft's writer has stopped. For a writer on another host, only the draft's age can tell."""
    found = _NAME.fullmatch(posixpath.basename(draft))
    assert found is not None
    if found["writer"] is None:
        return True
    if found["host"] == _HOST:
        if (pid := int(found["pid"])) == os.getpid():
            return found["writer"] not in _active
        if not psutil.pid_exists(pid):
            return True
    try:
        return time.time() - fs.modified(draft).timestamp() > _LONGEST_SAVE_SECONDS
    except (FileNotFoundError, NotImplementedError):
        return False
