"""The places where torch is patched while anything is sharded. `tensor/bypasses.py` says what happens there."""

import functools
import gc
from collections.abc import Callable, Sequence
from importlib import import_module
from itertools import product
from types import BuiltinFunctionType, MethodType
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
    """One for each kind of call that does not go through `__torch_function__`."""

    opaque_call: Wrapper  # TorchScript and `torch.func`
    set_attribute: Wrapper
    as_subclass: Wrapper
    set_memory: Wrapper
    make_parameter: Wrapper
    swap_tensors: Wrapper
    to_dlpack: Wrapper
    transformer_encoder: Wrapper
    flex_operator: Wrapper


def wrap_bypasses(patches: Patches, wrappers: Wrappers) -> None:
    places: list[tuple[Any, str, Wrapper]] = [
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
        # `flex_attention` checks its arguments, and then compiles a call of its operator in a context of its own.
        (flex.MODULE, "flex_attention_hop", wrappers.flex_operator),
    ]
    for owner, name, wrapper in places:
        patches.replace(owner, name, wrapper)
    # This warning would tell the user to compile a call that does run fused.
    shown, warning = flex.MODULE._WARNINGS_SHOWN, "flex_attention_performance"
    if warning not in shown:
        shown.add(warning)
        patches.on_undo(shown.discard, warning)


def wrap_exporters(patches: Patches, wrapper: Wrapper) -> None:
    """The functions that turn a module into a graph. Later releases lack parts of TorchScript."""
    places = [("torch.jit._recursive", "create_script_module"), ("torch.export._trace", "_export")]
    places += [("torch.jit._trace", "trace_module"), ("torch.jit", "trace_module"), ("torch.onnx", "export")]
    for module, name in places:
        if hasattr(import_module(module), name):
            patches.replace(import_module(module), name, wrapper)


def accept_in_foreach_kernels(patches: Patches, classes: Sequence[type]) -> None:
    lists: list[Any] = [_foreach_utils._foreach_supported_types, _foreach_supported_types]
    for supported, cls in product(lists, classes):
        supported.append(cls)
        patches.on_undo(supported.remove, cls)


@functools.cache  # the patch hides the difference
def owner_of_apply() -> type:
    """The class whose `apply` every custom Function reaches.

    Since torch 2.14 `Function.apply` is the C function itself, and before that it passed the call on to its base.
    """
    return _SingleLevelFunction if isinstance(vars(Function)["apply"], classmethod) else Function


def replace_function_apply(patches: Patches, apply: Callable) -> None:
    """Send the calls of every custom `autograd.Function` to `apply(cls, *args, **kwargs)`."""
    patches.set(owner_of_apply(), "apply", classmethod(apply))
    if owner_of_apply() is Function:
        _rebind_aliases(patches, apply)


def _rebind_aliases(patches: Patches, apply: Callable) -> None:
    """A name such as `gelu = Gelu.apply` would go round the patch. A class's namespace cannot be edited so."""
    for namespace in [each for each in gc.get_objects() if type(each) is dict]:
        for name, value in list(namespace.items()):
            if type(value) is BuiltinFunctionType and value.__name__ == "apply":
                is_ours = str(namespace.get("__package__")).partition(".")[0] == "lightning_mp"
                if isinstance(value.__self__, FunctionMeta) and not is_ours and "__module__" not in namespace:
                    namespace[name] = MethodType(apply, value.__self__)
                    patches.on_undo(_bind_again, namespace, name, namespace[name], value)


def _bind_again(namespace: dict, name: Any, ours: Any, original: Any) -> None:
    if namespace.get(name) is ours:
        namespace[name] = original


def disarm_fork() -> Patches:
    """For a dry run: torch then asks nothing of a GPU or of other ranks, and saves nothing."""
    patches, initialise_autocast = Patches(), torch.autocast.__init__
    patches.set(torch.autocast, "__init__", lambda self, *_, **__: initialise_autocast(self, "cpu", enabled=False))
    patches.set(torch.distributed, "is_initialized", lambda: False)
    patches.set(torch, "save", lambda *_, **__: None)
    for name in ("synchronize", "empty_cache"):
        patches.set(torch.cuda, name, lambda *_, **__: None)
    patches.set(torch.cuda, "is_current_stream_capturing", lambda: False)
    return patches
