"""Keeps a step's speed from depending on how deep the Python stack happens to be.

CPython stores frames in chunks of 16 KB. It maps a new chunk for a call that does not fit, and unmaps it on the return.
If the model's frames end just at a chunk's edge, each operation on a sharded tensor pays for both system calls and for
a page fault. Declaring one huge frame makes CPython allocate one large chunk. That changes only the speed, and
`CodeType.replace` is public.
"""

from collections.abc import Callable
from typing import Any

_SLOTS = 1 << 15  # CPython doubles a chunk until the frame fits, which leaves nearly as much again for nested calls


def with_room(function: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `function` from a frame whose chunk has room for about a thousand more frames."""
    return function(*args, **kwargs)


with_room.__code__ = with_room.__code__.replace(co_stacksize=_SLOTS)
