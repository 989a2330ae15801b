"""The private parts of torch's `flex_attention` and of `torch.compile` that `tensor/rules/flex.py` depends on."""

import inspect
from typing import Any

import torch
from torch._dynamo import eval_frame
from torch._higher_order_ops.flex_attention import flex_attention
from torch.nn.attention import flex_attention as public_module
from torch.utils import _triton

MODULE: Any = public_module
OPERATOR = flex_attention
mark_static = torch._dynamo.mark_static
has_triton = _triton.has_triton  # whether this machine can make a fused kernel for its GPUs


def called_under_inductor() -> bool:
    """Returns whether a caller is under `torch.compile` with Inductor, even if the stance has made it run eagerly."""
    frame = inspect.currentframe()
    while frame is not None:
        is_wrapper = frame.f_globals is vars(eval_frame) and frame.f_code.co_name == "compile_wrapper"
        if is_wrapper and getattr(frame.f_locals.get("self"), "compiler_config", None) is not None:
            return True
        frame = frame.f_back
    return False
