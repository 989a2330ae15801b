"""Watches modules being built, through torch's registration hooks, and defers their meta tensors."""

import itertools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunction
from torch.nn.modules import module as hooks
from torch.utils._device import DeviceContext, _device_constructors

from lightning_mp.layers.deferred import (
    Deferred,
    callers,
    defer,
    identity_of,
    is_recordable,
    on_meta,
    recorded,
    running_reset,
    take_place,
)
from lightning_mp.layers.journal import journal_of, serials
from lightning_mp.tensor.sharded import become

SKIPPED_INIT = "_lightning_mp_skipped"  # on a module: when `_init_weights` would have run on it, and which model's


class _Recording(DeviceContext):
    """What a `torch.device("meta")` context becomes with its first parameter. It sees tensors of no module too."""

    def __torch_function__(self, func: Any, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.tensor:
            _note_skipped_init_weights()
        if func in _device_constructors() and kwargs.get("out") is not None:
            return func(*args, **kwargs) if Deferred in types else recorded(func, args, kwargs)
        if func in _device_constructors() or any(each is not Tensor for each in types):
            return super().__torch_function__(func, types, args, kwargs)
        return recorded(func, args, kwargs)


def _note_skipped_init_weights() -> None:
    """transformers' `init_weights` makes a tensor to learn the default device, and on meta it then does nothing."""
    for frame in itertools.islice(callers(), 5):
        model = frame.f_locals.get("self") if frame.f_code.co_name == "init_weights" else None
        if isinstance(model, nn.Module) and hasattr(model, "_init_weights"):
            _note_skipped(model, model)


def _note_skipped(module: nn.Module, model: nn.Module) -> None:
    if SKIPPED_INIT in vars(module) or vars(module).get("_is_hf_initialized"):
        return
    for child in module.children():
        _note_skipped(child, child if hasattr(child, "init_weights") and hasattr(child, "_init_weights") else model)
    serial = next(serials)
    vars(module)[SKIPPED_INIT] = (serial, identity_of(model))
    for _, tensor in _registered(module):
        if type(tensor) is Deferred:
            defer(tensor).note_loss(identity_of(module), serial)


def _registered(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in itertools.chain(module._parameters.items(), module._buffers.items()):
        if tensor is not None:
            yield name, tensor


def _is_adapting_a_meta_layer() -> bool:
    """PEFT builds an adapter with values and then moves it to its base layer's device, where they would be lost."""
    tuners = sys.modules.get("peft.tuners.tuners_utils")
    for frame in callers() if tuners else ():
        if frame.f_code.co_name.startswith("update_layer"):
            layer: Any = frame.f_locals.get("self")
            if isinstance(layer, tuners.BaseTunerLayer):  # type: ignore[union-attr]
                return any(type(parameter) is Deferred for parameter in layer.get_base_layer().parameters())
    return False


def _on_tensor(module: nn.Module, name: str, tensor: Tensor | None) -> None:
    if tensor is None:
        return
    if type(tensor) in (Tensor, nn.Parameter) and not is_recordable(tensor) and _is_adapting_a_meta_layer():
        moved = on_meta(tensor)
        become(tensor, nn.Parameter(moved, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else moved)
    if not is_recordable(tensor):
        return
    for mode in torch.overrides._get_current_function_mode_stack():
        if type(mode) is DeviceContext and mode.device.type == "meta":
            mode.__class__ = _Recording
    journal, old = defer(tensor), module._parameters.get(name, module._buffers.get(name))
    with DisableTorchFunction():
        if old is not None and is_recordable(old):
            take_place(journal, journal_of(old))
        elif old is not None and not any(edit.overwrites for edit in journal.edits):
            journal.note_loss(running_reset())
        if journal.owner is None or (journal.is_copy and old is None):
            journal.born, journal.owner = next(serials), (identity_of(module), name)
            journal.random_state = torch.get_rng_state().numpy().tobytes()
        journal.is_copy = False


def _on_module(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """`.to("meta")` and accelerate's `init_empty_weights` pass no hook. Their tensors show when a parent takes them."""
    if child is not None and type(child) is not torch.jit.RecursiveScriptModule:
        first = next((tensor for module in child.modules() for _, tensor in _registered(module)), None)
        if type(first) is not Deferred and is_recordable(first):
            adopt(child)


def adopt(root: nn.Module) -> None:
    """Defer the meta tensors that were not seen coming."""
    for module in root.modules():
        for name, tensor in _registered(module):
            if is_recordable(tensor) and (journal := defer(tensor)).owner is None:
                journal.born, journal.owner, journal.moved = next(serials), (identity_of(module), name), True


hooks.register_module_parameter_registration_hook(_on_tensor)
hooks.register_module_buffer_registration_hook(_on_tensor)
hooks.register_module_module_registration_hook(_on_module)
