"""The private parts of `nn.Module` and `nn.init`."""

from collections.abc import Callable
from operator import attrgetter
from types import FrameType
from typing import Any

import torch
from torch import nn

# A module's own tables, without its children's entries. They hold None for an absent bias.
own_parameters: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
own_buffers: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
own_children: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")

RESETS = ("reset_parameters", "_reset_parameters")  # the methods by which layers initialise themselves
TRUNCATED_NORMAL = "_no_grad_trunc_normal_"  # the function behind `nn.init.trunc_normal_`
EXTRA_STATE = "_extra_state"  # the name in a state dict for what `get_extra_state` gave
COMPILED_PREFIX = "_orig_mod."  # what `torch.compile(module)` puts before the names of its parameters
EXAMPLE_INPUT = "_example_input_array"  # where a LightningModule keeps its `example_input_array`


def is_compiled(module: nn.Module) -> bool:
    marks = ("_compiler_ctx", "_compiled_call_impl", "_orig_mod")
    return any(getattr(module, name, None) is not None for name in marks)


def computes_on_meta(frame: FrameType) -> bool:
    """For a frame that edits a meta tensor: whether it is `orthogonal_`, which later releases than 2.11 cut short."""
    return frame.f_code.co_name == "orthogonal_" and frame.f_globals is vars(torch.nn.init)
