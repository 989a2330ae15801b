"""What this process has done on the stand-in. A test clears a list, runs some code, and looks at the list."""

import sys
from typing import NamedTuple


class Synchronisation(NamedTuple):
    cause: str  # an operator such as "nonzero", "synchronize", or a blocking "copy to the host" or "copy to the device"
    place: str


class Collective(NamedTuple):
    name: str
    device: str  # "cuda" or "cpu"
    dtype: str
    bytes: int  # of its largest argument
    ranks: int
    place: str


synchronisations: list[Synchronisation] = []  # each time that the host waited for the device
collectives: list[Collective] = []


def place() -> str:
    """The innermost lines of Python that are running outside the stand-in."""
    frame, lines = sys._getframe(), []
    while frame and len(lines) < 3:
        folder, _, name = frame.f_code.co_filename.rpartition("/")
        if not folder.endswith("/fake_cuda") and name != "contextlib.py":
            lines.append(f"{folder.rpartition('/')[2]}/{name}:{frame.f_lineno}")
        frame = frame.f_back
    return " < ".join(lines)
