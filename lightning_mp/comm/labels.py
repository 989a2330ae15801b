"""Lets one compiled graph serve many layers, while its collectives still carry each layer's own name.

The graph's tags have a placeholder for the label of each input, which is filled in when the collective runs.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

_FIRST = 0xF0000  # of the characters that Unicode leaves to private use
_current: ContextVar[dict[int, str]] = ContextVar("labels")


def placeholder(number: int) -> str:
    return chr(_FIRST + number)


def table(labels: Sequence[str]) -> dict[int, str]:
    """From each placeholder to its label, as `str.translate` takes it."""
    return dict(enumerate(labels, _FIRST))


def use(labels: dict[int, str]) -> None:
    _current.set(labels)


def call_with(labels: dict[int, str], function: Callable, *args: Any) -> Any:
    before = _current.set(labels)
    try:
        return function(*args)
    finally:
        _current.reset(before)


def filled_in(tag: str) -> str:
    return tag if tag.isascii() else tag.translate(_current.get({}))
