"""The functions of torch that are patched while anything is sharded. `tensor/bypasses.py` has the replacements."""

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from importlib import import_module
from itertools import product
from types import BuiltinFunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._functorch import eager_transforms, vmap
from torch.autograd import Function
from torch.autograd.function import FunctionMeta, _SingleLevelFunction
from torch.optim.optimizer import _foreach_supported_types
from torch.utils import _foreach_utils, dlpack

from lightning_mp._compat import flex
from lightning_mp._compat.patches import Patches

Wrapper = Callable[[Any], Any]  # from torch's own function to its replacement


class Wrappers(NamedTuple):
    """Holds a wrapper for each kind of call that does not go through `__torch_function__`."""

    opaque_call: Wrapper  # TorchScript and `torch.func`
    set_attribute: Wrapper
    as_subclass: Wrapper
    set_memory: Wrapper
    make_parameter: Wrapper
    swap_tensors: Wrapper
    to_dlpack: Wrapper
    transformer_encoder: Wrapper
    flex_operator: Wrapper
    flatten_rnn: Wrapper


def wrap_bypasses(patches: Patches, wrappers: Wrappers) -> None:
    targets: list[tuple[Any, str, Wrapper]] = [
        (torch._C.ScriptFunction, "__call__", wrappers.opaque_call),
        (torch._C.ScriptMethod, "__call__", wrappers.opaque_call),
        (vmap, "_flat_vmap", wrappers.opaque_call),
        (vmap, "_add_batch_dim", wrappers.opaque_call),
        (eager_transforms, "_wrap_for_grad", wrappers.opaque_call),
        (Tensor, "__setattr__", wrappers.set_attribute),
        (Tensor, "as_subclass", wrappers.as_subclass),
        (Tensor, "set_", wrappers.set_memory),
        (Tensor, "_make_subclass", wrappers.make_parameter),
        (nn.Parameter, "__new__", wrappers.make_parameter),
        (torch.utils, "swap_tensors", wrappers.swap_tensors),
        (dlpack, "to_dlpack", wrappers.to_dlpack),
        (torch, "to_dlpack", wrappers.to_dlpack),
        (nn.TransformerEncoder, "forward", wrappers.transformer_encoder),
        (nn.RNNBase, "flatten_parameters", wrappers.flatten_rnn),
        # `flex_attention` checks its arguments, and then compiles a call of its operator in a context of its own.
        (flex.MODULE, "flex_attention_hop", wrappers.flex_operator),
    ]
    for owner, name, wrapper in targets:
        patches.replace(owner, name, wrapper)
    # This warning would tell the user to compile a call that does run fused.
    shown, warning = flex.MODULE._WARNINGS_SHOWN, "flex_attention_performance"
    if warning not in shown:
        shown.add(warning)
        patches.on_undo(shown.discard, warning)


def wrap_exporters(patches: Patches, wrapper: Wrapper) -> None:
    """Wraps the functions that turn a module into a graph. Later releases lack parts of TorchScript."""
    targets = [("torch.jit._recursive", "create_script_module"), ("torch.export._trace", "_export")]
    targets += [("torch.jit._trace", "trace_module"), ("torch.jit", "trace_module"), ("torch.onnx", "export")]
    for module, name in targets:
        if hasattr(import_module(module), name):
            patches.replace(import_module(module), name, wrapper)


def accept_in_foreach_kernels(patches: Patches, classes: Sequence[type]) -> None:
    lists: list[Any] = [_foreach_utils._foreach_supported_types, _foreach_supported_types]
    for supported, cls in product(lists, classes):
        supported.append(cls)
        patches.on_undo(supported.remove, cls)


@functools.cache  # once patched, `Function.apply` is a classmethod in every release
def owner_of_apply() -> type:
    """Returns the class whose `apply` every custom Function reaches.

    From torch 2.14 `Function.apply` is the C function itself. Before that it passes the call on to its base class.
    """
    return _SingleLevelFunction if isinstance(vars(Function)["apply"], classmethod) else Function


def replace_function_apply(patches: Patches, apply: Callable) -> None:
    """Sends the calls of every custom `autograd.Function` to `apply(cls, *args, **kwargs)`."""
    patches.set(owner_of_apply(), "apply", classmethod(apply))
    redirect_aliases(patches, users_modules())


def users_modules() -> list[ModuleType]:
    """Returns the imported Python modules other than this package's."""
    modules = [each for name, each in list(sys.modules.items()) if name.partition(".")[0] != "lightning_mp"]
    return [each for each in modules if type(each) is ModuleType]


def redirect_aliases(patches: Patches, owners: Iterable[Any]) -> None:
    """Sends attributes such as `gelu = Gelu.apply` through the patch of `replace_function_apply`.

    From torch 2.14 they hold the C function, which bypasses that patch. Before that release nothing needs to change.
    """
    for owner in owners if owner_of_apply() is Function else ():
        for name, value in list(vars(owner).items()):
            is_apply = type(value) is BuiltinFunctionType and value.__name__ == "apply"
            if is_apply and isinstance(value.__self__, FunctionMeta):
                patches.set(owner, name, MethodType(vars(Function)["apply"].__func__, value.__self__))


def disarm_fork() -> Patches:
    """Returns the patches for a dry run, under which torch uses no GPU and no other rank, and saves nothing."""
    patches, initialise_autocast = Patches(), torch.autocast.__init__
    patches.set(torch.autocast, "__init__", lambda self, *_, **__: initialise_autocast(self, "cpu", enabled=False))
    patches.set(torch.distributed, "is_initialized", lambda: False)
    patches.set(torch, "save", lambda *_, **__: None)
    for name in ("synchronize", "empty_cache"):
        patches.set(torch.cuda, name, lambda *_, **__: None)
    patches.set(torch.cuda, "is_current_stream_capturing", lambda: False)
    return patches
