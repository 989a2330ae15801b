"""Lets one compiled graph serve many layers, while its collectives still carry each layer's own name.

The graph's tags have a placeholder for the label of each input, which is filled in when the collective runs.
"""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

_FIRST = 0xF0000  # of the characters that Unicode leaves to private use
_current: dict[int, str] = {}  # of the graph that is running


def placeholder(number: int) -> str:
    return chr(_FIRST + number)


def combined(labels: Sequence[str]) -> str:
    """A short text that differs for other labels, or another order of them."""
    text = " ".join(labels)
    placeholders = dict.fromkeys(letter for letter in ("" if text.isascii() else text) if ord(letter) >= _FIRST)
    return " ".join([f"{zlib.crc32(text.encode()):x}", *placeholders])


def table(labels: Sequence[str]) -> dict[int, str]:
    """From each placeholder to its label, as `str.translate` takes it."""
    return dict(enumerate(labels, _FIRST))


def use(labels: dict[int, str]) -> None:
    global _current
    _current = labels


def call_with(labels: dict[int, str], function: Callable, *args: Any) -> Any:
    before = _current
    use(labels)
    try:
        return function(*args)
    finally:
        use(before)


def filled_in(tag: str) -> str:
    return tag if tag.isascii() else tag.translate(_current)
