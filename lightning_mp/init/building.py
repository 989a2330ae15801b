"""Turns the meta tensors that modules register into `Deferred` tensors, through torch's global registration hooks."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.nn.modules import module as hooks

from lightning_mp._compat.dispatch import DeviceContext, device_constructors, function_modes, without_torch_function
from lightning_mp._compat.modules import own_buffers, own_parameters
from lightning_mp.init.callers import (
    IDENTITY,
    RAN_INIT_WEIGHTS,
    identity_of,
    model_in_init_weights,
    peft_layer,
    running_reset,
)
from lightning_mp.init.edit_log import log_of, serials
from lightning_mp.init.streams import note_draw
from lightning_mp.init.tensor import Deferred, defer, is_recordable, on_meta, recorded, take_place
from lightning_mp.tensor.swap import become

# These are attributes of a module, as are those in `callers.py`.
SKIPPED_INIT = "_lightning_mp_skipped"  # the serial at which a model skipped `_init_weights` here, and its identity
_BUILT_ON_META = "_lightning_mp_built"


class _Recording(DeviceContext):
    """Replaces the class of a `torch.device("meta")` context, to also record tensors that no module has yet."""

    def __torch_function__(self, func: Any, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        # transformers' `init_weights` makes a tensor to learn the default device, and does nothing if that is meta.
        if func is torch.tensor and (model := model_in_init_weights()) is not None:
            _note_skipped(model, model)
        if func in device_constructors() and kwargs.get("out") is not None:
            return func(*args, **kwargs) if Deferred in types else recorded(func, args, kwargs)
        if func in device_constructors() or any(each is not Tensor for each in types):
            return super().__torch_function__(func, types, args, kwargs)
        return recorded(func, args, kwargs)


def _note_skipped(module: nn.Module, model: nn.Module) -> None:
    """Logs that `model._init_weights` would now have run on the module and its submodules, in transformers' order."""
    if SKIPPED_INIT in vars(module) or vars(module).get("_is_hf_initialized"):
        return
    for child in module.children():
        _note_skipped(child, child if hasattr(child, "init_weights") and hasattr(child, "_init_weights") else model)
    for name, parameter in own_parameters(module).items():
        if type(parameter) is nn.Parameter and parameter.is_cpu:  # `torch.FloatTensor` ignores the device context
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
    """Returns the meta weight for which PEFT is now building an adapter, if any."""
    if (found := peft_layer()) is None:
        return None
    return next((each for each in found[0].get_base_layer().parameters() if type(each) is Deferred), None)


def _move_to_meta(tensor: Tensor) -> None:
    moved = on_meta(tensor)
    become(tensor, nn.Parameter(moved, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else moved)


def _move_adapter_early(adapter: Tensor, base: Tensor) -> None:
    """Moves a new adapter to the meta device and to its base weight's dtype, so that its initialisation is recorded.

    PEFT would initialise it first and then move it, which would lose the values. It skips adapters that are on meta.
    """
    if not is_recordable(adapter):
        _move_to_meta(adapter)
    dtype = adapter.dtype
    if dtype != base.dtype and dtype.is_floating_point and base.is_floating_point():
        defer(adapter)
        adapter.data = adapter.data.to(base.dtype)
        defer(adapter).working_dtype = dtype


def _on_tensor(module: nn.Module, name: str, tensor: Tensor | None) -> None:
    """Starts recording a meta parameter or buffer that the module is about to register."""
    if tensor is None or torch.compiler.is_compiling():
        return
    old = own_parameters(module).get(name, own_buffers(module).get(name))
    if type(tensor) in (Tensor, nn.Parameter) and (base := _adapted_weight()) is not None:
        if is_recordable(tensor) and old is not None and not is_recordable(old) and old.shape == tensor.shape:
            tensor.data = on_meta(old.to(tensor.dtype))  # PEFT has moved a tensor that its layers share
        _move_adapter_early(tensor, base)
    if not is_recordable(tensor):
        return
    for mode in function_modes():
        if type(mode) is DeviceContext and mode.device.type == "meta":
            mode.__class__ = _Recording
    log = defer(tensor)
    with without_torch_function():
        if old is not None and is_recordable(old):
            take_place(log, log_of(old))
        elif old is not None and not log.was_overwritten:
            log.note_loss(running_reset())
        if log.owner is None or (log.is_copy and old is None):
            log.born, log.owner = next(serials), (identity_of(module), name)
            log.built_on_meta = vars(module)[_BUILT_ON_META] = True
        log.is_copy = False


def _on_module(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Adopts a child's tensors from `.to("meta")` or accelerate's `init_empty_weights`, which pass no tensor hook."""
    if isinstance(child, nn.Module) and not torch.compiler.is_compiling() and not isinstance(child, ScriptModule):
        first = next((tensor for module in child.modules() for _, tensor in _registered(module)), None)
        if type(first) is not Deferred and is_recordable(first):
            adopt(child)


def adopt(root: nn.Module) -> None:
    """Starts recording the meta tensors that no registration hook has seen. Their earlier edits are unknown."""
    for module in root.modules():
        for name, tensor in _registered(module):
            if is_recordable(tensor) and (log := defer(tensor)).owner is None:
                log.born, log.owner, log.moved = next(serials), (identity_of(module), name), True
                log.built_on_meta = _BUILT_ON_META in vars(module)  # then a plain pickle has dropped its edit log


def remove_notes(root: nn.Module) -> None:
    """Removes the attributes that recording has put on the modules."""
    for module in root.modules():
        for note in (IDENTITY, RAN_INIT_WEIGHTS, SKIPPED_INIT, _BUILT_ON_META):
            vars(module).pop(note, None)


hooks.register_module_parameter_registration_hook(_on_tensor)
hooks.register_module_buffer_registration_hook(_on_tensor)
hooks.register_module_module_registration_hook(_on_module)
