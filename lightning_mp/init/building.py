"""Watches modules being built, through torch's registration hooks, and defers their meta tensors."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.nn.modules import module as hooks

from lightning_mp._compat.dispatch import DeviceContext, device_constructors, function_modes, without_torch_function
from lightning_mp._compat.modules import own_buffers, own_parameters
from lightning_mp.init.callers import BUILT_ON_META, frames, identity_of, peft_layer, running_reset
from lightning_mp.init.edit_log import log_of, serials
from lightning_mp.init.streams import note_draw
from lightning_mp.init.tensor import Deferred, defer, is_recordable, on_meta, recorded, take_place
from lightning_mp.tensor.swap import become

SKIPPED_INIT = "_lightning_mp_skipped"  # on a module: when `_init_weights` would have run on it, and which model's


class _Recording(DeviceContext):
    """What a `torch.device("meta")` context becomes with its first parameter. It sees tensors of no module too."""

    def __torch_function__(self, func: Any, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.tensor:
            _note_skipped_init_weights()
        if func in device_constructors() and kwargs.get("out") is not None:
            return func(*args, **kwargs) if Deferred in types else recorded(func, args, kwargs)
        if func in device_constructors() or any(each is not Tensor for each in types):
            return super().__torch_function__(func, types, args, kwargs)
        return recorded(func, args, kwargs)


def _note_skipped_init_weights() -> None:
    """transformers' `init_weights` makes a tensor to learn the default device, and on meta it then does nothing."""
    for frame in itertools.islice(frames(), 3):
        model = frame.f_locals.get("self") if frame.f_code.co_name == "init_weights" else None
        if isinstance(model, nn.Module) and hasattr(model, "_init_weights"):
            _note_skipped(model, model)


def _note_skipped(module: nn.Module, model: nn.Module) -> None:
    if SKIPPED_INIT in vars(module) or vars(module).get("_is_hf_initialized"):
        return
    for child in module.children():
        _note_skipped(child, child if hasattr(child, "init_weights") and hasattr(child, "_init_weights") else model)
    for name, parameter in own_parameters(module).items():
        if type(parameter) is nn.Parameter and parameter.is_cpu:  # as from `torch.FloatTensor`; it was skipped as well
            _move_to_meta(parameter)
            _on_tensor(module, name, parameter)
    serial, draw = next(serials), note_draw()
    vars(module)[SKIPPED_INIT] = (serial, identity_of(model))
    for _, tensor in _registered(module):
        if type(tensor) is Deferred:
            defer(tensor).note_loss(identity_of(module), serial=serial, draw=draw)


def _registered(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in itertools.chain(own_parameters(module).items(), own_buffers(module).items()):
        if tensor is not None:
            yield name, tensor


def _adapted_weight() -> Tensor | None:
    """The meta weight for which PEFT is now building an adapter, if it is."""
    if (found := peft_layer()) is None:
        return None
    return next((each for each in found[0].get_base_layer().parameters() if type(each) is Deferred), None)


def _move_to_meta(tensor: Tensor) -> None:
    moved = on_meta(tensor)
    become(tensor, nn.Parameter(moved, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else moved)


def _join(adapter: Tensor, base: Tensor) -> None:
    """PEFT initialises an adapter and then moves it to its base's device, which would lose the values. So it moves
    first. PEFT leaves alone what is on the meta device, so the cast to the base's dtype is made here too."""
    if not is_recordable(adapter):
        _move_to_meta(adapter)
    dtype = adapter.dtype
    if dtype != base.dtype and dtype.is_floating_point and base.is_floating_point():
        defer(adapter)
        adapter.data = adapter.data.to(base.dtype)
        defer(adapter).working_dtype = dtype


def _on_tensor(module: nn.Module, name: str, tensor: Tensor | None) -> None:
    if tensor is None or torch.compiler.is_compiling():
        return
    old = own_parameters(module).get(name, own_buffers(module).get(name))
    if type(tensor) in (Tensor, nn.Parameter) and (base := _adapted_weight()) is not None:
        if is_recordable(tensor) and old is not None and not is_recordable(old) and old.shape == tensor.shape:
            tensor.data = on_meta(old.to(tensor.dtype))  # PEFT has moved a tensor that its layers share
        _join(tensor, base)
    if not is_recordable(tensor):
        return
    for mode in function_modes():
        if type(mode) is DeviceContext and mode.device.type == "meta":
            mode.__class__ = _Recording
    log = defer(tensor)
    with without_torch_function():
        if old is not None and is_recordable(old):
            take_place(log, log_of(old))
        elif old is not None and not any(edit.overwrites for edit in log.edits):
            log.note_loss(running_reset())
        if log.owner is None or (log.is_copy and old is None):
            log.born, log.owner = next(serials), (identity_of(module), name)
            log.built_on_meta = vars(module)[BUILT_ON_META] = True
        log.is_copy = False


def _on_module(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """`.to("meta")` and accelerate's `init_empty_weights` pass no hook. Their tensors show when a parent takes them."""
    if isinstance(child, nn.Module) and not torch.compiler.is_compiling() and not isinstance(child, ScriptModule):
        first = next((tensor for module in child.modules() for _, tensor in _registered(module)), None)
        if type(first) is not Deferred and is_recordable(first):
            adopt(child)


def adopt(root: nn.Module) -> None:
    """Defer the meta tensors that were not seen coming."""
    for module in root.modules():
        for name, tensor in _registered(module):
            if is_recordable(tensor) and (log := defer(tensor)).owner is None:
                log.born, log.owner, log.moved = next(serials), (identity_of(module), name), True
                log.built_on_meta = BUILT_ON_META in vars(module)  # then a plain pickle has dropped its edit log


hooks.register_module_parameter_registration_hook(_on_tensor)
hooks.register_module_buffer_registration_hook(_on_tensor)
hooks.register_module_module_registration_hook(_on_module)
