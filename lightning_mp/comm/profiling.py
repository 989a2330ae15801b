"""Reports collectives, waiting and the batch's broadcast as named spans, to torch's profiler and to listeners."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from lightning_mp._compat.dispatch import torch_is_profiling

PREFIX = "[lightning_mp]"
listeners: list[Callable[[str], AbstractContextManager]] = []  # each returns a context for a span's name
_open: set[str] = set()  # the spans in progress, which are not reported again when nested


def timed(name: str, function: Callable, *args: Any) -> Any:
    """Returns `function(*args)`, inside a span if anything is profiling."""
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
