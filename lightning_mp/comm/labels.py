"""Lets one compiled graph serve many layers, while its collectives still carry each layer's own name.

The graph's tags have a placeholder for the label of each input, which is filled in when the collective runs.
"""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

_FIRST = 0xF0000  # the start of one of Unicode's private-use areas
_current: dict[int, str] = {}  # the table of the graph that is running


def placeholder(number: int) -> str:
    """Returns the character that stands for the label of the graph's input with this number."""
    return chr(_FIRST + number)


def combined(labels: Sequence[str]) -> str:
    """Returns a short tag that changes with the labels and their order, and keeps their placeholders."""
    text = " ".join(labels)
    placeholders = dict.fromkeys(letter for letter in ("" if text.isascii() else text) if ord(letter) >= _FIRST)
    return " ".join([f"{zlib.crc32(text.encode()):x}", *placeholders])


def table(labels: Sequence[str]) -> dict[int, str]:
    """Maps each placeholder to its label, in the form that `str.translate` takes."""
    return dict(enumerate(labels, _FIRST))


def use(labels: dict[int, str]) -> None:
    """Sets the table with which `filled_in` replaces placeholders."""
    global _current
    _current = labels


def call_with(labels: dict[int, str], function: Callable, *args: Any) -> Any:
    """Calls the function with `labels` in use, and then restores the previous table."""
    before = _current
    use(labels)
    try:
        return function(*args)
    finally:
        use(before)


def filled_in(tag: str) -> str:
    return tag if tag.isascii() else tag.translate(_current)
