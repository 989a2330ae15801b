"""What the call stack says about a call on a meta tensor: which initialiser makes it, and whether that will skip."""

import inspect
import itertools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from torch import Tensor, nn

from lightning_mp._compat.dispatch import DEVICE_CONTEXT_MODULE
from lightning_mp._compat.modules import RESETS
from lightning_mp.init.edit_log import serials

# Attributes of a module. They are plain values, so that copies and pickles of it keep them.
IDENTITY, BUILT_ON_META = "_lightning_mp_identity", "_lightning_mp_built"
RAN_INIT_WEIGHTS = "_lightning_mp_ran"  # False if the module asked about the meta device instead

_TORCH_INITIALISERS = {each.__code__: each for each in vars(nn.init).values() if inspect.isfunction(each)}


def identity_of(module: nn.Module) -> int:
    """A deep copy of a layer has the same one."""
    return vars(module).setdefault(IDENTITY, next(serials))


def frames() -> Iterator[FrameType]:
    """From the innermost outwards, without those that only pass a call on to its recording."""
    frame = sys._getframe().f_back
    while frame is not None:
        if not str(frame.f_globals.get("__name__")).startswith(("lightning_mp.init.", DEVICE_CONTEXT_MODULE)):
            yield frame
        frame = frame.f_back


def running_reset() -> int | None:
    """The module whose `reset_parameters` is running. Of nested calls the outermost counts."""
    found = None
    for frame in frames():
        function = frame.f_code.co_name
        if function in (*RESETS, "_init_weights") and isinstance(module := frame.f_locals.get("self"), nn.Module):
            if function in RESETS:
                found = identity_of(module)
            else:
                vars(module)[RAN_INIT_WEIGHTS] = True
    return found


def skipping_torch_initialiser(frame: FrameType) -> tuple[Callable, dict[str, Any]] | None:
    """Some functions of `torch.nn.init` ask `is_meta` and return at once. This gives one, and its arguments."""
    if frame.f_globals is not vars(nn.init):
        return None
    return _TORCH_INITIALISERS[frame.f_code], {key: frame.f_locals[key] for key in inspect.getargs(frame.f_code).args}


def asks_for_meta(frame: FrameType, attribute: str) -> bool:
    """Whether code reads this attribute to learn if a tensor is on the meta device, and so may skip its work."""
    if frame.f_code.co_name.startswith("_move_adapter"):  # PEFT's; `building.py` does its work
        return False
    return attribute == "is_meta" or "meta" in frame.f_code.co_consts


def note_question_before_init_weights(attribute: str) -> None:
    """A model that asks about the meta device as it initialises itself may then skip its `_init_weights`."""
    asked = False
    for frame in itertools.islice(frames(), 4):  # it may ask through a helper
        code, module = frame.f_code, frame.f_locals.get("self")
        asked = asked or asks_for_meta(frame, attribute)
        if isinstance(module, nn.Module):
            names = (code.co_name, *code.co_names)
            if asked and (code.co_name == "__init__" or any(name.endswith("init_weights") for name in names)):
                vars(module)[RAN_INIT_WEIGHTS] = False
            return


def parameter_class_being_built() -> type | None:
    """The subclass of `nn.Parameter` whose constructor makes the present call, if one does."""
    frame = next(frames())
    built = frame.f_locals["cls"] if frame.f_code.co_qualname == "Parameter.__new__" else None
    return None if built is nn.Parameter else built


def peft_layer() -> tuple[Any, str] | None:
    """The layer to which PEFT is now adding an adapter, and that adapter's name."""
    tuners: Any = sys.modules.get("peft.tuners.tuners_utils")
    if tuners is None:
        return None
    for frame in frames():
        if frame.f_code.co_name.startswith("update_layer"):
            layer = frame.f_locals.get("self")
            if isinstance(layer, tuners.BaseTunerLayer):
                return layer, frame.f_locals.get("adapter_name", "")
    return None


def adapter_being_built() -> list[Tensor]:
    if (found := peft_layer()) is None:
        return []
    layer, adapter = found
    return [t for name, t in (*layer.named_parameters(), *layer.named_buffers()) if adapter in name.split(".")]
