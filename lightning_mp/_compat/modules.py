"""The private parts of `nn.Module` and `nn.init`."""

from collections.abc import Callable
from operator import attrgetter
from types import FrameType, FunctionType
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from lightning_mp._compat.patches import Interceptor, Listener, Patches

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

_MODULE_CALLS = Interceptor(nn.Module, "__call__")


def loads_as_torch_does(module: nn.Module) -> bool:
    """Returns whether loading a state dict into the module itself runs no override and no hook of the user's."""
    methods = (module.load_state_dict, module._load_from_state_dict)
    has_hooks = module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks
    return not has_hooks and all(str(getattr(each, "__module__", "")).startswith("torch.") for each in methods)


def all_modules(root: nn.Module) -> list[nn.Module]:
    """Returns `root.modules()` in breadth-first order. It builds no names, and so is quick enough for every step."""
    found, seen = [root], {id(root), id(None)}
    for module in found:
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)  # type: ignore[arg-type]
    return found


def named_buffers(root: nn.Module) -> list[tuple[str, Any]]:
    """Returns `root.named_buffers()` more quickly. A buffer with several names may get another one than torch's."""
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
    """Returns whether any of the module's own buffers is part of the state dict."""
    return any(
        each is not None and name not in module._non_persistent_buffers_set for name, each in module._buffers.items()
    )


def has_hooks(module: nn.Module) -> bool:
    """Returns whether calling the module runs any hooks, either its own or global ones."""
    own = module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    return bool(own or nn.modules.module._has_any_global_hook())


def count_hooks(root: nn.Module) -> int:
    """Returns the number of forward hooks and pre-hooks on `root` and its descendants, including global ones."""
    tables = [table for module in root.modules() for table in (module._forward_pre_hooks, module._forward_hooks)]
    return sum(
        map(len, [*tables, nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks])
    )


def around_module_calls(patches: Patches, listener: Listener) -> None:
    """Runs each call of a module through `listener`, whose result Dynamo must be able to trace.

    The listener must not look at the values that pass between modules, since `is_only_wrapper` ignores it.
    """
    _MODULE_CALLS.listen(patches, listener)


def is_called_as_usual(module: nn.Module) -> bool:
    """Returns whether calling the module only runs its class's `forward`, and it looks up attributes as usual."""
    if has_hooks(module) or "forward" in vars(module) or module._compiled_call_impl is not None:
        return False
    names = ("__call__", CALL, "__getattr__", "__getattribute__")
    return all(getattr(type(module), name) is getattr(nn.Module, name) for name in names)


def is_only_wrapper(wrapper: Callable, wrapped: Callable) -> bool:
    """Returns whether `wrapper`, which wraps the method `CALL`, is the only patch that module calls go through."""
    if getattr(nn.Module, CALL) is not wrapper or "__getattribute__" in vars(nn.Module):
        return False
    methods = (wrapped, _MODULE_CALLS.without_listeners(), nn.Module.__getattr__)
    return all(type(method) is FunctionType and method.__globals__ is vars(nn.modules.module) for method in methods)


def computes_on_meta(frame: FrameType) -> bool:
    """Returns whether the frame is `nn.init.orthogonal_`, which after torch 2.11 returns early on a meta tensor."""
    return frame.f_code.co_name == "orthogonal_" and frame.f_globals is vars(torch.nn.init)
