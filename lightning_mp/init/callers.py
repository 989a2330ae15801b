"""Finds out from the call stack which code is using a meta tensor. No other file of `init` looks at the stack.

This is a last resort. Initialisers skip or lose their work on the meta device, and neither torch, transformers nor PEFT
has a hook that says which of them is running. The alternative would be to patch the user's classes for good. The
functions here only read documented attributes of frames and code objects, never bytecode or line numbers, and only
when a meta tensor is used or, with PEFT imported, when a module registers a tensor.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from itertools import islice
from types import FrameType
from typing import Any

from torch import nn

from lightning_mp._compat.dispatch import DEVICE_CONTEXT_MODULE
from lightning_mp._compat.modules import RESETS, computes_on_meta
from lightning_mp.init.edit_log import serials

# These attributes of a module hold plain values, so that its copies and pickles keep them.
IDENTITY = "_lightning_mp_identity"  # see `identity_of`
RAN_INIT_WEIGHTS = "_lightning_mp_ran"  # True if `_init_weights` ran, False if the module checked for meta instead

_TORCH_INITIALISERS = {each.__code__: each for each in vars(nn.init).values() if inspect.isfunction(each)}


def identity_of(module: nn.Module) -> int:
    """Returns a number that identifies the module and its deep copies."""
    return vars(module).setdefault(IDENTITY, next(serials))


def _frames() -> Iterator[FrameType]:
    """Yields the callers from the innermost outwards, without the frames that only record or forward the call."""
    frame = inspect.currentframe()
    while frame is not None:
        if not str(frame.f_globals.get("__name__")).startswith(("lightning_mp.init.", DEVICE_CONTEXT_MODULE)):
            yield frame
        frame = frame.f_back


def _module_of(frame: FrameType) -> nn.Module | None:
    """Returns the module whose method the frame runs, if any."""
    module = frame.f_locals.get("self")
    return module if isinstance(module, nn.Module) else None


def is_called_from(prefix: str, depth: int = 1) -> bool:
    """Returns whether the full dotted name of one of the nearest `depth` callers starts with `prefix`."""
    names = (f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}" for frame in islice(_frames(), depth))
    return any(name.startswith(prefix) for name in names)


def running_reset() -> int | None:
    """Returns the identity of the outermost module whose `reset_parameters` is running.

    If a module's `_init_weights` is running, this is noted on that module.
    """
    found = None
    for frame in _frames():
        name = frame.f_code.co_name
        if name in RESETS and (module := _module_of(frame)) is not None:
            found = identity_of(module)
        elif name == "_init_weights" and (module := _module_of(frame)) is not None:
            vars(module)[RAN_INIT_WEIGHTS] = True
    return found


def calling_torch_initialiser() -> tuple[Callable, dict[str, Any]] | None:
    """Returns the function of `torch.nn.init` that is the direct caller, and its arguments.

    `trunc_normal_` and a few others check `is_meta` and return at once, so that is all we see of their call.
    """
    frame = next(_frames())
    if frame.f_globals is not vars(nn.init):
        return None
    names, _, _, values = inspect.getargvalues(frame)
    return _TORCH_INITIALISERS[frame.f_code], {name: values[name] for name in names}


def is_inside_orthogonal() -> bool:
    """Returns whether the direct caller is `nn.init.orthogonal_`, which computes on meta tensors in torch 2.11."""
    return computes_on_meta(next(_frames()))


def _checks_for_meta(frame: FrameType, attribute: str) -> bool:
    if frame.f_code.co_name.startswith("_move_adapter"):  # `building.py` does the work that PEFT skips there
        return False
    # Reading `.device` is common and harmless, unless the function also has the string "meta" to compare it with.
    return attribute == "is_meta" or "meta" in frame.f_code.co_consts


def caller_checks_for_meta(attribute: str) -> bool:
    """Returns whether the caller reads `is_meta` or `device` to detect the meta device, and so may skip its work."""
    return _checks_for_meta(next(_frames()), attribute)


def note_check_before_init_weights(attribute: str) -> None:
    """Notes on a model that it may skip its `_init_weights`, as in `if not self.weight.is_meta: self.apply(...)`.

    That is assumed if it checks for the meta device in `__init__`, or in a method that mentions `init_weights`.
    """
    has_checked = False
    for frame in islice(_frames(), 4):  # the model may check through a helper
        has_checked = has_checked or _checks_for_meta(frame, attribute)
        if (module := _module_of(frame)) is not None:
            code = frame.f_code
            mentions_it = any(name.endswith("init_weights") for name in (code.co_name, *code.co_names))
            if has_checked and (code.co_name == "__init__" or mentions_it):
                vars(module)[RAN_INIT_WEIGHTS] = False
            return


def model_in_init_weights() -> nn.Module | None:
    """Returns the transformers model whose `init_weights` is one of the nearest callers, if any."""
    models = (_module_of(frame) for frame in islice(_frames(), 3) if frame.f_code.co_name == "init_weights")
    return next((model for model in models if hasattr(model, "_init_weights")), None)


def parameter_class_being_built() -> type | None:
    """Returns the subclass of `nn.Parameter` whose constructor is the direct caller, if any."""
    frame = next(_frames())
    built = frame.f_locals["cls"] if frame.f_code.co_qualname == "Parameter.__new__" else None
    return None if built is nn.Parameter else built


def peft_layer() -> tuple[Any, str] | None:
    """Returns the layer to which PEFT is now adding an adapter, and that adapter's name."""
    tuners: Any = sys.modules.get("peft.tuners.tuners_utils")
    if tuners is None:
        return None
    for frame in _frames():
        if frame.f_code.co_name.startswith("update_layer") and isinstance(_module_of(frame), tuners.BaseTunerLayer):
            return _module_of(frame), frame.f_locals.get("adapter_name", "")
    return None
