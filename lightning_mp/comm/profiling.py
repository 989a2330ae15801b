"""Shows collectives, waiting and the handover of the batch by name, in torch's profiler or in a loop's own."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from lightning_mp._compat.dispatch import torch_is_profiling

PREFIX = "[lightning_mp]"
listeners: list[Callable[[str], AbstractContextManager]] = []  # each is entered with the name of a span
_open: set[str] = set()  # a listener need not take one name twice at a time


def timed(name: str, function: Callable, *args: Any) -> Any:
    """Returns `function(*args)`. While nobody profiles, that is all."""
    if not listeners and not torch_is_profiling():
        return function(*args)
    with span(name):
        return function(*args)


@contextmanager
def span(name: str) -> Iterator[None]:
    with ExitStack() as stack:
        if name not in _open:
            _open.add(name)
            stack.callback(_open.remove, name)
            for listener in [*listeners, torch.profiler.record_function] if torch_is_profiling() else listeners:
                stack.enter_context(listener(PREFIX + name))
        yield
