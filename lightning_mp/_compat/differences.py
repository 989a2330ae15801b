"""What differs between the supported versions of torch. Each is told by the feature itself, not by a number."""

import functools
import sys
from collections.abc import Callable
from types import FrameType, FunctionType
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd import Function
from torch.autograd.function import _SingleLevelFunction


def all_gather_single(*args: Any, **kwargs: Any) -> Any:
    """torch 2.13 renamed it, and warns of the old name."""
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return gather(*args, **kwargs)


@functools.cache  # the guard hides the difference
def owner_of_apply() -> type:
    """The class whose `apply` every custom function reaches.

    Since torch 2.14 `Function.apply` is the C function itself, and before that it passed the call on to its base.
    """
    return _SingleLevelFunction if isinstance(vars(Function)["apply"], classmethod) else Function


def let_compiled_code_accept(subclass: type) -> None:
    """It checks the classes of its inputs on its first run, with `__torch_function__` off. torch 2.16 has no list."""
    runtime: Any = sys.modules.get("torch._functorch._aot_autograd.runtime_wrappers")
    if subclass not in getattr(runtime, "HANDLED_TYPES", (subclass,)):
        runtime.HANDLED_TYPES = (*runtime.HANDLED_TYPES, subclass)


def computes_on_meta(frame: FrameType) -> bool:
    """For a frame that edits a meta tensor: whether it is `orthogonal_`, which later releases than 2.11 cut short."""
    return frame.f_code.co_name == "orthogonal_" and frame.f_globals is vars(torch.nn.init)


def run_body(function: Any, args: tuple, kwargs: dict) -> Any:
    """Run a function that torch writes in Python. The calls in it go to `__torch_function__`, and it does not."""
    if hasattr(torch.overrides, "redispatch_function"):
        return torch.overrides.redispatch_function(function, (), args, kwargs)
    return _blind_to_overrides(function)(*args, **kwargs)


class _Overlay:
    """A module with some of its names replaced."""

    def __init__(self, module: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _blind_to_overrides(function: FunctionType) -> Callable:
    """A copy whose opening `if has_torch_function(...)` is false, in each of the ways that torch spells it."""
    checks = {f"has_torch_function{kind}": lambda *_: False for kind in ("", "_unary", "_variadic")}
    names = {**function.__globals__, **checks, "torch": _Overlay(torch, overrides=_Overlay(torch.overrides, **checks))}
    blind = FunctionType(function.__code__, names, function.__name__, function.__defaults__, function.__closure__)
    blind.__kwdefaults__ = function.__kwdefaults__
    return blind
