"""Keeps a step's speed from depending on how deep the Python stack happens to be.

CPython stores frames in chunks of 16 KB. It maps a new chunk for a call that does not fit, and unmaps it on the return.
If the model's code lies just at such an edge, each operation on a sharded tensor pays for both and for a page fault.
"""

from collections.abc import Callable
from typing import Any

_SLOTS = 1 << 15  # a chunk is doubled until the frame fits, so nearly as much again is left for the calls inside


def with_room(function: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` from a frame whose chunk has room for about a thousand more."""
    return function(*args, **kwargs)


with_room.__code__ = with_room.__code__.replace(co_stacksize=_SLOTS)
