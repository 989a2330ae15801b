"""The private parts of activation checkpointing."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch.utils import checkpoint
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily

from lightning_mp._compat.dispatch import in_fake_mode

# In torch 2.11 a custom Function, which computes nothing, holds the inputs for the recomputation. Later there is none.
INPUT_SAVER: type | None = getattr(checkpoint, "_NoopSaveInputs", None)


def is_recorded() -> bool:
    """Selective checkpointing records each operation of the forward pass, and later hands some results out again."""
    if not torch._C._len_torch_dispatch_stack() or in_fake_mode():  # a compiler decides by itself what to recompute
        return False
    return type(_get_current_dispatch_mode()).__module__ == "torch.utils.checkpoint"


def is_recomputed() -> bool:
    """Whether a checkpoint runs the current code twice, and so expects it to save the same tensors each time."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", None) == checkpoint.__name__


def unrecorded() -> AbstractContextManager:
    """For work that the recomputation would not repeat call by call, or that overwrites its own results."""
    return _pop_mode_temporarily() if is_recorded() else nullcontext()
