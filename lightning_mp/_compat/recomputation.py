"""Selective activation checkpointing records each operation of the forward pass, and hands some results out again."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily


def is_recorded() -> bool:
    if not torch._C._len_torch_dispatch_stack():
        return False
    return type(_get_current_dispatch_mode()).__module__ == "torch.utils.checkpoint"


def unrecorded() -> AbstractContextManager:
    """For work that the recomputation would not repeat call by call, or that overwrites its own results."""
    return _pop_mode_temporarily() if is_recorded() else nullcontext()
