"""The private parts of torch's dispatch: `__torch_function__`, `__torch_dispatch__`, their modes, and `torch.func`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import FunctionType
from typing import Any

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad
from torch.utils import _device, _python_dispatch, _pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only

# Context managers
without_torch_function = torch._C.DisableTorchFunction
without_subclasses = torch._C.DisableTorchFunctionSubclass  # modes stay on
with_torch_function = torch._C._EnableTorchFunction  # type: ignore[attr-defined]
without_dispatch_modes = _python_dispatch._disable_current_modes
without_autocast = torch._C._DisableAutocast
outside_transforms = temporarily_clear_interpreter_stack

DeviceContext: Any = _device.DeviceContext  # the mode behind `with torch.device(...)`
DEVICE_CONTEXT_MODULE = _device.__name__
device_constructors = _device._device_constructors  # the functions to which that mode gives its device
function_modes = torch.overrides._get_current_function_mode_stack
any_autocast = torch._C._is_any_autocast_enabled
in_dispatch_mode = torch._C._len_torch_dispatch_stack
in_function_mode = torch._C._is_torch_function_mode_enabled
torch_is_profiling = torch._C._autograd._profiler_enabled
in_transform = torch._C._are_functorch_transforms_active  # of `torch.func`
is_transformed = torch._C._functorch.is_functorch_wrapped_tensor
OPERATOR_TYPES = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
_function_stack_length, _tracing_state = torch._C._len_torch_function_stack, torch._C._get_tracing_state
_set_tracing_state = torch._C._set_tracing_state  # type: ignore[attr-defined]
_dispatch_mode, _FAKE = torch._C._get_dispatch_mode, torch._C._TorchDispatchModeKey.FAKE


def in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def in_fake_mode() -> bool:
    """Returns whether a compiler is running the code on fake tensors."""
    return _dispatch_mode(_FAKE) is not None


def is_tracing() -> bool:
    """Returns whether TorchScript's tracer is running."""
    return _tracing_state() is not None


def is_observed() -> bool:
    """Returns whether a mode, a `torch.func` transform or the TorchScript tracer sees calls on plain tensors."""
    return bool(_function_stack_length() or in_dispatch_mode() or in_transform() or _tracing_state())


def unobserved() -> AbstractContextManager:
    """Returns a context that hides calls on plain tensors from modes, transforms and the TorchScript tracer."""
    return _without_observers() if is_observed() else nullcontext()


@contextmanager
def _without_observers() -> Iterator[None]:
    with ExitStack() as stack:
        if _function_stack_length():
            modes = [torch.overrides._pop_mode() for _ in function_modes()]
            for mode in modes:
                stack.callback(torch.overrides._push_mode, mode)
        if torch._C._len_torch_dispatch_stack():
            stack.enter_context(without_dispatch_modes())
        if in_transform():
            stack.enter_context(outside_transforms())
        if tracing := _tracing_state():
            _set_tracing_state(None)
            stack.callback(_set_tracing_state, tracing)
        yield


def let_compiled_code_accept(subclass: type) -> None:
    """Adds `subclass` to the input classes that a compiled graph accepts on its first run.

    The graph checks them with `__torch_function__` disabled. torch 2.16 no longer has this list.
    """
    runtime: Any = sys.modules.get("torch._functorch._aot_autograd.runtime_wrappers")
    if subclass not in getattr(runtime, "HANDLED_TYPES", (subclass,)):
        runtime.HANDLED_TYPES = (*runtime.HANDLED_TYPES, subclass)


def run_body(function: Any, args: tuple, kwargs: dict) -> Any:
    """Runs a Python function of torch's, so that `__torch_function__` sees the calls inside it but not the function."""
    if hasattr(torch.overrides, "redispatch_function"):
        return torch.overrides.redispatch_function(function, (), args, kwargs)
    return _blind_to_overrides(function)(*args, **kwargs)


def past_one_handler(function: Any, args: tuple, kwargs: dict) -> Any:
    """Calls a function of torch's so that the innermost mode sees not this call, but those that it leads to.

    torch 2.11 cannot do that, and hides them too.
    """
    if hasattr(torch.overrides, "redispatch_function"):
        return torch.overrides.redispatch_function(function, (), args, kwargs)
    with torch.overrides._pop_mode_temporarily():
        return function(*args, **kwargs)


class _Overlay:
    """A view of a module in which some names are replaced."""

    def __init__(self, module: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _blind_to_overrides(function: FunctionType) -> Callable:
    """Returns a copy of the function in which `has_torch_function(...)` is false, however torch spells that check."""
    checks = {f"has_torch_function{kind}": lambda *_: False for kind in ("", "_unary", "_variadic")}
    names = {**function.__globals__, **checks, "torch": _Overlay(torch, overrides=_Overlay(torch.overrides, **checks))}
    blind = FunctionType(function.__code__, names, function.__name__, function.__defaults__, function.__closure__)
    blind.__kwdefaults__ = function.__kwdefaults__
    return blind
