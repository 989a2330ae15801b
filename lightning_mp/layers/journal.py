"""Notes what happens to a module while it is built on the meta device, so that it can be repeated with values."""

import inspect
import itertools
import sys
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._device import DeviceContext
from torch.utils.weak import WeakIdKeyDictionary

from lightning_mp.tensor.fallback import name_of
from lightning_mp.tensor.sharded import tensors_in

RESETS = ("reset_parameters", "_reset_parameters")  # these are run again, so their edits need no note
_BIRTH, _BORROWED, _EDITS, _INITIALISED = (f"_lightning_mp_{name}" for name in ("birth", "borrowed", "edits", "ran"))
_ORIGIN = "_lightning_mp_origin"
_COPIES = ("clone", "to", "float", "double", "half", "bfloat16")
_serials, _first_owners = itertools.count(), WeakIdKeyDictionary()


class Birth(NamedTuple):
    """A deep copy of a layer has the same one, and so gets the same weights, as it would have."""

    serial: int
    random_state: bytes


class Edit(NamedTuple):
    """A call that changed a tensor, or the view of it with `geometry`. Without `name` it cannot be repeated."""

    serial: int
    geometry: tuple[tuple[int, ...], tuple[int, ...], int]
    name: str | None
    of_init: bool  # a function of torch.nn.init, and not a method
    args: tuple
    kwargs: dict


class Notes(NamedTuple):
    birth: Birth | None
    borrowed: tuple[str, ...]  # parameters that its own initialiser never saw
    ran_init_weights: bool


def take_notes(module: nn.Module) -> Notes:
    birth = vars(module).pop(_BIRTH, None)
    return Notes(birth and Birth(*birth), vars(module).pop(_BORROWED, ()), vars(module).pop(_INITIALISED, False))


def edits_of(tensor: Tensor) -> list[Edit]:
    """They are kept with the storage, which views share, and with the object, which outlives a cast."""
    edits = vars(tensor.untyped_storage()).setdefault(_EDITS, [])
    return vars(tensor).setdefault(_EDITS, edits) if isinstance(tensor, nn.Parameter) else edits


def take_edits(tensor: Tensor) -> list[Edit]:
    return vars(tensor).pop(_EDITS, None) or vars(tensor.untyped_storage()).get(_EDITS, [])


class _Noting(DeviceContext):
    """What a `torch.device("meta")` context becomes with its first parameter."""

    _initialiser: FrameType | None = None  # the latest call into torch.nn.init

    def __torch_function__(self, func: Any, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        result = super().__torch_function__(func, types, args, kwargs)
        name = name_of(func)
        target: Any = args[0] if args else kwargs.get("tensor")
        if type(target) in (Tensor, nn.Parameter) and target.is_meta and target.layout == torch.strided:
            edits = edits_of(target)
            if name in _COPIES and not torch._C._is_alias_of(result, target):  # type: ignore[attr-defined]
                edits_of(result).extend(edits)
                vars(result.untyped_storage())[_ORIGIN] = edits
            elif name == "__set__" and func.__self__.__name__ == "data":
                if edits is edits_of(args[1]) or edits is vars(args[1].untyped_storage()).get(_ORIGIN):  # a cast
                    vars(target)[_EDITS] = edits_of(args[1])
                else:
                    self._note(target, name, args, kwargs)
            elif name in ("is_meta", "__setitem__") or name.startswith("__i") or name.rstrip("_") + "_" == name:
                self._note(target, name, args, kwargs)
        return result

    def _note(self, target: Tensor, name: str, args: tuple, kwargs: dict) -> None:
        initialiser, frame = None, sys._getframe().f_back
        while frame is not None:
            function = frame.f_code.co_name
            if function in RESETS:
                return
            if frame.f_globals is vars(nn.init):  # some of its functions skip meta tensors
                initialiser = frame
            elif function == "_init_weights" and isinstance(owner := frame.f_locals.get("self"), nn.Module):
                vars(owner)[_INITIALISED] = True
            frame = frame.f_back
        if initialiser is not None:
            if initialiser is self._initialiser:
                return
            self._initialiser, name = initialiser, initialiser.f_code.co_name
            (first, *others), values = inspect.getargs(initialiser.f_code).args, initialiser.f_locals
            target, args, kwargs = values[first], (), {each: values[each] for each in others}
        elif name in ("is_meta", "requires_grad_", "detach_", "share_memory_") or name in ("__int__", "__index__"):
            return
        repeatable = name != "__set__" and not any(t.is_meta for t in tensors_in((args[1:], kwargs)))
        call = (name, initialiser is not None, args[1:], kwargs) if repeatable else (None, False, (), {})
        geometry = (tuple(target.shape), target.stride(), int(target.storage_offset()))
        edits_of(target).append(Edit(next(_serials), geometry, *call))


def _note_birth(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
    """The order of construction, and which side of a tie was there first, cannot be seen afterwards."""
    if type(parameter) is nn.Parameter and parameter.is_meta:
        for mode in torch.overrides._get_current_function_mode_stack():
            if type(mode) is DeviceContext and mode.device.type == "meta":
                mode.__class__ = _Noting
        if _BIRTH not in vars(module):
            vars(module)[_BIRTH] = (next(_serials), torch.get_rng_state().numpy().tobytes())
        replaces = module._parameters.get(name) is not None and module._parameters[name] is not parameter
        if _first_owners.setdefault(parameter, id(module)) != id(module) or replaces:
            vars(module)[_BORROWED] = (*vars(module).get(_BORROWED, ()), name)


nn.modules.module.register_module_parameter_registration_hook(_note_birth)
