"""What this process has done on the stand-in. A test clears a list, runs some code, and looks at the list."""

import ctypes
import sys
from ctypes import c_char_p, c_int, c_int64
from typing import NamedTuple


class Synchronisation(NamedTuple):
    cause: str  # an operator such as "nonzero", "synchronize", or a blocking "copy to the host" or "copy to the device"
    place: str


class Collective(NamedTuple):
    name: str  # the operator of c10d, such as "allreduce_"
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


@ctypes.CFUNCTYPE(None, c_char_p)
def _on_synchronisation(cause):
    synchronisations.append(Synchronisation(cause.decode(), place()))


@ctypes.CFUNCTYPE(None, c_char_p, c_char_p, c_char_p, c_int64, c_int)
def _on_collective(name, device, dtype, size, ranks):
    collectives.append(Collective(name.decode(), device.decode(), dtype.decode(), size, ranks, place()))


def listen_to(library: ctypes.CDLL) -> None:
    library.fake_cuda_listen(_on_synchronisation, _on_collective)
