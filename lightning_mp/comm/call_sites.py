"""Finds the call sites of the user's own code on the stack, so that a message can point at them."""

import functools
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType, TracebackType

_TRAINERS = {"lightning", "pytorch_lightning"}
_FRAMEWORKS = {"lightning_mp", "torch", "torchmetrics", "lightning_fabric", "lightning_utilities", *_TRAINERS}
_FRAMEWORKS |= sys.stdlib_module_names
_MOST_CALLERS = 3
_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))


@functools.cache
def _package(module_name: object) -> str:
    return str(module_name).partition(".")[0]


def package_of(frame: FrameType) -> str:
    return _package(frame.f_globals.get("__name__"))


def is_users(frame: FrameType) -> bool:
    """Returns whether the frame is the user's code, which includes libraries that they call, such as transformers."""
    return package_of(frame) not in _FRAMEWORKS


def stack() -> Iterator[FrameType]:
    """Yields the frames of the stack, from the caller outwards."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def call_site_of(frame: FrameType) -> str:
    """Returns the frame's call site as "file:line"."""
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def users_call_site(lines: Iterable[tuple[FrameType, int]] | None = None) -> str | None:
    """Returns the call sites in the user's hook or script that have led here, or else one in an installed package.

    `lines` runs from the innermost frame outwards. It defaults to the current stack.
    """
    own, installed = list[str](), list[str]()
    for frame, line in ((each, each.f_lineno) for each in stack()) if lines is None else lines:
        if own and package_of(frame) in _TRAINERS:
            break
        if is_users(frame):
            file = frame.f_code.co_filename
            (installed if file.startswith(_INSTALLED) else own).append(f"{file}:{line}")
    return ", called from ".join(own[:1] + own[1:][-_MOST_CALLERS:] or installed[:1]) or None


def explain(error: BaseException) -> str:
    """Summarises an exception by its type, the call site in the user's code, and the first line of its message."""
    call_site, first_line = (
        users_call_site(list(traceback.walk_tb(error.__traceback__))[::-1]),
        str(error).partition("\n")[0],
    )
    return f"{type(error).__name__}{f' at {call_site}' if call_site else ''}: {first_line}"


def aside(call_site: str | None) -> str:
    """Returns the call site in parentheses for a message, or nothing if it is unknown."""
    return f" ({call_site})" if call_site else ""


def users_traceback(full: TracebackType | None) -> TracebackType | None:
    """Returns the traceback without the frames of this package, torch and Lightning."""
    short = None
    for frame, line in reversed(list(traceback.walk_tb(full))):
        if is_users(frame):
            short = TracebackType(short, frame, -1, line)
    return short
