"""The device that the meta device imitates while a step's cost is predicted. Rules read it; `imitating` sets it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

is_cpu = False
autocast: torch.dtype | None = None


@contextmanager
def imitating(cpu: bool, autocast_dtype: torch.dtype | None) -> Iterator[None]:
    """Makes rules treat meta tensors as tensors of a CPU or of a GPU, with or without autocast."""
    global is_cpu, autocast
    before = is_cpu, autocast
    is_cpu, autocast = cpu, autocast_dtype
    try:
        yield
    finally:
        is_cpu, autocast = before


def without_autocast() -> AbstractContextManager:
    return imitating(is_cpu, None)
