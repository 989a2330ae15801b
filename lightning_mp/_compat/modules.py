"""The private parts of `nn.Module` and `nn.init`."""

from collections.abc import Callable
from operator import attrgetter
from types import FrameType, FunctionType
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from lightning_mp._compat.patches import Patches

# A module's own tables, without its children's entries. They hold None for an absent bias.
own_parameters: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
own_buffers: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
own_children: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")

PARAMETRIZATION_CACHE = vars(parametrize), ("_cache", "_cache_enabled")  # globals, which `parametrize.cached` sets
CALL = "_call_impl"  # the method of `nn.Module` that runs the hooks and `forward`
RESETS = ("reset_parameters", "_reset_parameters")  # the methods by which layers initialise themselves
TRUNCATED_NORMAL = "_no_grad_trunc_normal_"  # the function behind `nn.init.trunc_normal_`
EXTRA_STATE = "_extra_state"  # the name in a state dict for what `get_extra_state` gave
COMPILED_PREFIX = "_orig_mod."  # what `torch.compile(module)` puts before the names of its parameters
EXAMPLE_INPUT = "_example_input_array"  # where a LightningModule keeps its `example_input_array`


def loads_as_torch_does(module: nn.Module) -> bool:
    """Whether loading a state dict into this module, its children aside, runs no override and no hook of the user's."""
    methods = (module.load_state_dict, module._load_from_state_dict)
    has_hooks = module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks
    return not has_hooks and all(str(getattr(each, "__module__", "")).startswith("torch.") for each in methods)


def all_modules(root: nn.Module) -> list[nn.Module]:
    """Those of `root.modules()`, level by level. It makes no names, and so is quick enough for every step."""
    found, seen = [root], {id(root), id(None)}
    for module in found:
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)  # type: ignore[arg-type]
    return found


def named_buffers(root: nn.Module) -> list[tuple[str, Any]]:
    """Those of `root.buffers()`. One that has several names may get another of them than torch would give it."""
    modules, seen, found = [("", root)], {id(root), id(None)}, []
    for path, module in modules:
        for name, buffer in module._buffers.items():
            if id(buffer) not in seen:
                seen.add(id(buffer))
                found.append((path + name, buffer))
        for name, child in module._modules.items():
            if id(child) not in seen:
                seen.add(id(child))
                modules.append((f"{path}{name}.", child))  # type: ignore[arg-type]
    return found


def has_saved_buffers(module: nn.Module) -> bool:
    """Whether any of its own is part of the state dict."""
    return any(
        each is not None and name not in module._non_persistent_buffers_set for name, each in module._buffers.items()
    )


def has_hooks(module: nn.Module) -> bool:
    """Whether a call of it runs any, be they its own or those of all modules."""
    own = module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    return bool(own or nn.modules.module._has_any_global_hook())


def count_hooks(root: nn.Module) -> int:
    """Those that a forward pass of it would run."""
    tables = [table for module in root.modules() for table in (module._forward_pre_hooks, module._forward_hooks)]
    return sum(
        map(len, [*tables, nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks])
    )


def around_module_calls(patches: Patches, wrapper: Callable[[Callable], Callable]) -> None:
    """For a wrapper that looks at no value which passes between modules, so that `is_only_wrapper` may ignore it."""
    call: Any = wrapper(nn.Module.__call__)
    call.passes_on_to = _own_call()
    patches.set(nn.Module, "__call__", call)


def _own_call() -> Callable:
    return getattr(nn.Module.__call__, "passes_on_to", nn.Module.__call__)


def is_called_as_usual(module: nn.Module) -> bool:
    """Whether calling it is calling its class's `forward`, and its attributes are found as any module's are."""
    if has_hooks(module) or "forward" in vars(module) or module._compiled_call_impl is not None:
        return False
    names = ("__call__", CALL, "__getattr__", "__getattribute__")
    return all(getattr(type(module), name) is getattr(nn.Module, name) for name in names)


def is_only_wrapper(wrapper: Callable, wrapped: Callable) -> bool:
    """Whether `wrapper`, put around the method `CALL`, is all that is not torch's own in any module's call."""
    if getattr(nn.Module, CALL) is not wrapper or "__getattribute__" in vars(nn.Module):
        return False
    methods = (wrapped, _own_call(), nn.Module.__getattr__)
    return all(type(method) is FunctionType and method.__globals__ is vars(nn.modules.module) for method in methods)


def computes_on_meta(frame: FrameType) -> bool:
    """For a frame that edits a meta tensor: whether it is `orthogonal_`, which later releases than 2.11 cut short."""
    return frame.f_code.co_name == "orthogonal_" and frame.f_globals is vars(torch.nn.init)
