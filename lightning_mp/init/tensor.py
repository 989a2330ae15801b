"""A meta tensor that logs what is done to it, inside a `torch.device("meta")` context or outside."""

import copy
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor, nn

from lightning_mp._compat.dispatch import (
    is_transformed,
    tree_map_only,
    with_torch_function,
    without_subclasses,
    without_torch_function,
)
from lightning_mp._compat.tensors import PARAMETER_FLAG, is_alias, version_or_zero
from lightning_mp.init import callers, errors, tracing
from lightning_mp.init.callers import running_reset
from lightning_mp.init.edit_log import EditLog, Lazy, View, log_of, set_log
from lightning_mp.tensor.containers import tensors_in
from lightning_mp.tensor.fallback import name_of
from lightning_mp.tensor.sharded import LazyTensor, Proxy, full_tensor

_COPIES = {"clone", "contiguous", "to", "type", "type_as", "float", "double", "half", "bfloat16"}
_NO_EDITS = {"requires_grad_", "detach_", "share_memory_", "t_", "transpose_", "squeeze_", "unsqueeze_"}
_OPERATORS = {f"__i{name}__" for name in "add sub mul div truediv floordiv mod pow and or xor lshift rshift".split()}  # noqa: SIM905


class Deferred(Tensor):
    """A module's meta parameter or buffer, or a view or copy of one. `defer` gives the user's own object this class."""

    def __new__(cls, data: Tensor, requires_grad: bool = True, **_: Any) -> Any:
        """Returns an ordinary parameter, since loaders such as accelerate's call `type(old)(value, **vars(old))`."""
        return nn.Parameter(data, requires_grad)

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    @classmethod
    def __torch_function__(cls, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            with without_subclasses():
                return func(*args, **kwargs or {})
        if not all(each in (cls, Tensor) or issubclass(each, LazyTensor) for each in types):
            return NotImplemented
        with without_subclasses():
            return recorded(func, args, kwargs or {})

    def __deepcopy__(self, memo: dict) -> Tensor:
        twin = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        defer(twin).is_copy = False  # its module is copied with it
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles an ordinary meta tensor, so that the file opens anywhere. Only `_pickled` keeps the edit log."""
        tensor = plain(self)
        vars(tensor).update({name: value for name, value in vars(self).items() if name != PARAMETER_FLAG})
        return tensor.__reduce_ex__(protocol)

    def __setattr__(self, name: str, value: Any) -> None:
        """Makes `MyParameter(tensor)` a MyParameter. For an unknown class, torch would only set a flag."""
        if name == PARAMETER_FLAG and (subclass := callers.parameter_class_being_built()):
            defer(self).note_loss(running_reset())  # that class records nothing
            self.__class__ = subclass
        else:
            super().__setattr__(name, value)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return repr(plain(self))


def _pickled(tensor: Tensor) -> tuple:
    """Pickles the tensor with its edit log, for a process that `spawn` starts."""
    with without_torch_function():
        return _unpickled, (log_of(tensor), View.of(tensor), tensor.dtype, tensor.requires_grad, vars(tensor))


ForkingPickler.register(Deferred, _pickled)


def _unpickled(log: EditLog, view: View, dtype: torch.dtype, requires_grad: bool, attributes: dict) -> Tensor:
    with without_torch_function():
        base = torch.empty_strided(log.layout.shape, log.layout.stride, dtype=dtype, device="meta")
        tensor = view.on(base).detach().requires_grad_(requires_grad)
        set_log(tensor, log)
    tensor.__class__ = Deferred
    vars(tensor).update(attributes)
    return tensor


def is_recordable(tensor: Any) -> bool:
    with without_torch_function():
        if type(tensor) not in (Tensor, nn.Parameter, Deferred) or not tensor.is_meta:
            return False
        return tensor.layout == torch.strided and not is_transformed(tensor)


def defer(tensor: Tensor) -> EditLog:
    """Records the edits of this meta tensor from now on, and returns its log."""
    if isinstance(tensor, nn.Parameter):
        vars(tensor)[PARAMETER_FLAG] = True  # how torch knows a parameter of another class
    tensor.__class__ = Deferred
    with without_torch_function():
        return log_of(tensor)


def plain(tensor: Tensor) -> Tensor:
    """Returns an ordinary tensor or parameter for the same meta storage, which records nothing."""
    with without_torch_function():
        data = tensor.detach()
        return nn.Parameter(data, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else data


def stop_recording(tensor: Tensor) -> EditLog:
    """Gives the tensor its original class back, and returns its log."""
    if type(tensor) is Deferred:
        original: Any = nn.Parameter if vars(tensor).pop(PARAMETER_FLAG, False) else Tensor
        tensor.__class__ = original
    return log_of(tensor)


def load_later(tensor: Tensor, value: Lazy) -> None:
    """Logs that the meta tensor is overwritten with a value from a file."""
    log = defer(tensor)
    with without_torch_function():
        log.note(Tensor.copy_, (View.of(tensor), value), {})


def value_in_file(tensor: Tensor) -> Lazy | None:
    """Returns the value from `load_later`, if nothing has edited the tensor since."""
    with without_torch_function():
        return log_of(tensor).from_file(View.of(tensor)) if type(tensor) is Deferred else None


def on_meta(value: Tensor) -> Tensor:
    """Returns a meta tensor that will get this value."""
    with without_torch_function():
        tensor = torch.empty_like(value, device="meta")
        log_of(tensor).note(Tensor.copy_, (View.of(tensor), value.detach().clone()), {}, running_reset())
    return tensor


def recorded(func: Callable, args: tuple, kwargs: dict) -> Any:
    """Makes the call, and logs what it means for the values of the meta tensors in it."""
    if tracing.is_tracing():
        return tracing.call_unrecorded(Deferred, func, args, kwargs)
    name = name_of(func)
    if name == "__set__" and func.__self__.__name__ == "data" and is_recordable(args[0]):  # type: ignore[attr-defined]
        return _assign_data(func, *args)
    if func.__name__ == "__get__" and name not in ("is_meta", "device", "data", "T", "mT"):
        return func(*args, **kwargs)
    operands = [tensor for tensor in tensors_in((args, kwargs)) if is_recordable(tensor)]
    versions = [_version(tensor) for tensor in operands]
    try:
        result = func(*args, **kwargs)
    except RuntimeError as error:  # the error keeps its class and its first words, for code that catches it
        if "meta tensor" in str(error).lower() and (message := errors.cannot_read(name, operands)):
            error.args = (f"{error} {message}",)
        raise
    if not operands:
        return result
    with without_torch_function():
        if name in ("is_meta", "device"):
            _note_device_check(name, operands[0])
            return result
        if name in _NO_EDITS or name == "set_":  # `set_` brings the new storage's edit log along
            return result
        targets = _targets(name, args, kwargs)
        if targets and callers.is_inside_orthogonal():
            if name == "copy_":  # it copies its result, so the entire call is logged in place of its operations
                _note_torch_initialiser()
        elif len(targets) == 1 and is_recordable(targets[0]):
            _note_edit(func, targets[0], args, kwargs)
        elif targets and not any(target.is_meta for target in targets):
            if message := errors.cannot_read(name, operands):  # torch would silently leave the ordinary target as it is
                raise RuntimeError(message)
        elif name == "empty_like" and not result.is_meta:
            errors.check_to_empty(operands[0])
        else:
            for tensor, version in zip(operands, versions):
                if _version(tensor) != version or any(tensor is target for target in targets):
                    log_of(tensor).note_loss(running_reset())
        for output in tensors_in(result):
            if type(output) is Tensor and is_recordable(output):
                _inherit_log(name, operands[0], output, args)
                if type(output) is Tensor and (loaded := [log for log in map(log_of, operands) if log.is_loaded]):
                    defer(output).computed_from = loaded[0].label  # so that reading it is an error with a name
    return result


def _version(tensor: Tensor) -> int:
    with without_torch_function():
        return version_or_zero(tensor)


def _targets(name: str, args: tuple, kwargs: dict) -> list[Tensor]:
    """Returns the tensors that a call writes to, judging by torch's naming conventions."""
    if kwargs.get("out") is not None:
        return tensors_in(kwargs["out"])
    if name == "__setitem__" or name in _OPERATORS or (name.endswith("_") and not name.endswith("__")):
        return tensors_in(args[0] if args else kwargs.get("tensor", kwargs.get("input")))
    return []


def _inherit_log(name: str, source: Tensor, output: Tensor, args: tuple) -> None:
    """Gives `output` the history of `source`, if it is a view or a copy of it."""
    if not is_alias(output, source):
        # transformers pads a bias by zero elements when it ties a head.
        copies = name in _COPIES or (name == "pad" and len(args) > 1 and not any(args[1]))
        if not copies or not args or source is not args[0] or not _keeps_values(source.dtype, output.dtype):
            return
        log, view = log_of(source), View.of(source)
        if view == log.layout and source.dtype == log.dtype:
            set_log(output, log.copied(View.of(output), output.dtype))
        elif source.dtype == log.dtype and (value := log.from_file(view)):
            log_of(output).note(Tensor.copy_, (View.of(output), value), {})
    if type(source) is Deferred:
        output.__class__ = Deferred


def _keeps_values(before: torch.dtype, after: torch.dtype) -> bool:
    """Returns whether this cast can be replayed. Any other would turn blanks into numbers."""
    return before == after or (before.is_floating_point and after.is_floating_point)


def _assign_data(setter: Callable, target: Tensor, value: Tensor) -> None:
    with without_torch_function():
        old = log_of(target)
        setter(target, value if value.is_meta else on_meta(value))
        take_place(log_of(target), old)


def take_place(new: EditLog, old: EditLog) -> None:
    """Notes that a module now holds the tensor of `new` in place of that of `old`."""
    is_cast, new.is_copy = new.is_copy and new.origin == old.origin, False
    if new is old or is_cast:
        return
    new.displace(old)
    if new.owner is None:
        new.born, new.owner, new.built_on_meta = old.born, old.owner, old.built_on_meta
        if not new.was_overwritten:
            new.note_loss(running_reset())


def _note_edit(func: Callable, target: Tensor, args: tuple, kwargs: dict) -> None:
    """Logs an in-place call on `target`. It is lost if it reads a meta tensor whose values a replay cannot get."""
    log, initialiser, lost = log_of(target), running_reset(), []

    def kept(tensor: Tensor) -> Any:
        if not tensor.is_meta:
            return _snapshot(tensor)
        if is_recordable(tensor) and tensor.dtype == (source := log_of(tensor)).dtype:
            if source is log:
                return View.of(tensor)
            if value := source.from_file(View.of(tensor)):
                return value
        lost.append(tensor)

    noted_args, noted_kwargs = tree_map_only(Tensor, kept, (args, kwargs))
    if func is Tensor.copy_ and len(lost) == 1 and _is_full_copy(target, lost[0]):
        twin = log_of(lost[0]).copied(log.layout, log.dtype)
        twin.displace(log)
        set_log(target, twin)
    elif lost or func.__name__.startswith("resize"):
        log.note_loss(initialiser, is_partial=log.is_partial(func, View.of(target)))
    else:
        log.note(func, noted_args, noted_kwargs, initialiser)


def _snapshot(tensor: Tensor) -> Tensor:
    if isinstance(tensor, Proxy):  # it belongs to a sharded module, or to a checkpoint that is read lazily
        with with_torch_function():
            return full_tensor(tensor.detach()).to("cpu", copy=True)
    return tensor.detach().to("cpu", copy=True)


def _is_full_copy(target: Tensor, source: Tensor) -> bool:
    """Returns whether all of another layer's tensor is copied, as in `ema.load_state_dict(model.state_dict())`."""
    if not is_recordable(source) or source.shape != target.shape or not _keeps_values(source.dtype, target.dtype):
        return False
    return log_of(source).owner is not None and all(
        (View.of(tensor), tensor.dtype) == (log_of(tensor).layout, log_of(tensor).dtype) for tensor in (target, source)
    )


def _note_torch_initialiser() -> bool:
    """If the caller is a function of `torch.nn.init`, logs its entire call as one edit and returns True."""
    if (found := callers.calling_torch_initialiser()) is not None:
        function, arguments = found
        _note_edit(function, arguments["tensor"], (), arguments)
    return found is not None


def _note_device_check(attribute: str, tensor: Tensor) -> None:
    """Logs what an initialiser may skip after it has read `is_meta` or `device`, and found the meta device."""
    errors.check_distribution(tensor)
    if _note_torch_initialiser():
        return
    if callers.caller_checks_for_meta(attribute):
        if (initialiser := running_reset()) is not None:
            log_of(tensor).note_loss(initialiser)
        if (found := callers.peft_layer()) is not None:
            layer, adapter = found
            for name, each in (*layer.named_parameters(), *layer.named_buffers()):
                if adapter in name.split(".") and is_recordable(each):
                    log_of(each).note_loss()
    callers.note_check_before_init_weights(attribute)
