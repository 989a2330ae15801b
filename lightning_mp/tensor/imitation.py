"""What the meta device stands for while `advice` makes a dry run, for the rules that depend on the device."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

is_cpu = False
autocast: torch.dtype | None = None


@contextmanager
def without_autocast() -> Iterator[None]:
    global autocast
    before, autocast = autocast, None
    try:
        yield
    finally:
        autocast = before
