"""The private parts of torch's `flex_attention` and of `torch.compile` that `tensor/rules/flex.py` leans on."""

import inspect
from typing import Any

from torch._dynamo import eval_frame
from torch._higher_order_ops.flex_attention import flex_attention
from torch.nn.attention import flex_attention as public_module
from torch.utils import _triton

# `flex_attention` checks its arguments, and then calls the operator by this name of its module.
MODULE: Any = public_module
OPERATOR_NAME = "flex_attention_hop"
OPERATOR = flex_attention
COMPILING_NAME = "setup_compilation_env"  # the context in which it compiles that call

has_triton = _triton.has_triton  # whether this machine can make a fused kernel for its GPUs

UNFUSED_WARNING = "flex_attention_performance"  # torch gives it once, unless it is in `MODULE._WARNINGS_SHOWN`


def called_under_inductor() -> bool:
    """Whether a caller was given to `torch.compile` with its usual backend, though the stance may have skipped that."""
    frame = inspect.currentframe()
    while frame is not None:
        is_wrapper = frame.f_globals is vars(eval_frame) and frame.f_code.co_name == "compile_wrapper"
        if is_wrapper and getattr(frame.f_locals.get("self"), "compiler_config", None) is not None:
            return True
        frame = frame.f_back
    return False
