"""What a block can read or change beside its weights, as it was before a call, so that the call can be repeated.

That is the attributes and buffers of its modules, the objects among its arguments (a KV cache), what its hooks and the
globals of its code refer to (a list of auxiliary losses), the random generators of Python and numpy, and the settings
of torch that a `with` block around the model may have changed.
"""

import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache, partial
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.backends import cuda

from lightning_mp._compat.modules import PARAMETRIZATION_CACHE, all_modules, own_buffers, own_parameters
from lightning_mp.engine.random_state import GENERATORS

_MAPPINGS, _SEQUENCES = (dict, OrderedDict, defaultdict, Counter), (list, deque, set)
_ATOMS = frozenset({bool, int, float, str, bytes, type(None), ModuleType, torch.dtype, torch.device, torch.Size})
_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "lightning", "lightning_fabric", "pytorch_lightning"}
_LIBRARIES = (_LIBRARIES | {"lightning_mp"}) - {"__main__"}
_DEPTH, _MOST_ITEMS = 6, 10_000  # beyond them lie datasets and the like
_SMALL_BYTES = 64 << 10
_SETTINGS: list[tuple[Callable, Callable]] = [
    (random.getstate, random.setstate),
    (np.random.get_state, np.random.set_state),
    (torch.get_default_dtype, torch.set_default_dtype),
    (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),  # the kernels for attention, on a CPU too
    (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
    (cuda.math_sdp_enabled, cuda.enable_math_sdp),
    (cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
]


def _contents(container: Any) -> list:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _has(container: Any, contents: list) -> bool:
    present = _contents(container)
    return len(present) == len(contents) and all(a is b for a, b in zip(present, contents))


def _refill(container: Any, contents: list) -> None:
    if _has(container, contents):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(contents, contents[len(contents) // 2 :]):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)


@lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[str, ...]:
    inner = (name for each in code.co_consts if isinstance(each, CodeType) for name in _names_in(each))
    return (*code.co_names, *inner)


def _is_of_a_library(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).partition(".")[0] in _LIBRARIES


@lru_cache(maxsize=1024)
def _members_of(cls: type) -> tuple[Any, ...]:
    """The methods of a class that is no library's, and its containers."""
    members = (each for base in cls.__mro__ if not _is_of_a_library(base) for each in vars(base).items())
    kinds = (FunctionType, *_MAPPINGS, *_SEQUENCES)
    return tuple(each for name, each in members if type(each) in kinds and (name == "__call__" or name[:2] != "__"))


class Snapshot:
    """`edited` are weights of the block that the call may edit."""

    def __init__(self, block: nn.Module, arguments: Any, edited: Sequence[Tensor]) -> None:
        self._seen: set[int] = set()
        # Each with its contents, and whether it is the call's own or has been changed by it.
        self._containers: list[tuple[Any, list, bool]] = []
        self._tensors: list[tuple[Tensor, Tensor]] = []
        self._weights = [(weight, weight.detach().clone()) for weight in edited]
        self._settings: list[tuple[Callable, Callable, Any]] = []  # how to read each, how to set it, and its value
        for get, put in _SETTINGS:
            self._note_setting(get, put)
        for parameter in block.parameters():
            self._note_attribute(parameter, "requires_grad")
        modules = all_modules(block)
        self._seen.update(map(id, modules))
        self._buffers = {id(each) for module in modules for each in own_buffers(module).values()}
        self._code: list[Any] = [*{type(module) for module in modules}, *self._note_globals(*PARAMETRIZATION_CACHE)]
        for module in modules:
            self._visit(vars(module), _DEPTH, is_own=True)
        self._visit(arguments, _DEPTH + 2, is_own=True)
        for each in self._code:
            self._visit(each, _DEPTH, is_own=False)
        del self._seen, self._buffers, self._code

    def _note_setting(self, get: Callable, put: Callable) -> None:
        self._settings.append((get, put, get()))

    def _note_attribute(self, owner: Any, name: str) -> None:
        self._note_setting(partial(getattr, owner, name), partial(setattr, owner, name))

    def _note_globals(self, table: dict, names: Sequence[str]) -> list[Any]:
        found = {name: table[name] for name in names if name in table}
        for name, value in found.items():
            if not isinstance(value, (type, ModuleType, FunctionType)):
                self._note_setting(partial(table.get, name), partial(table.__setitem__, name))
        return list(found.values())

    def _visit(self, value: Any, depth: int, is_own: bool) -> None:
        kind = type(value)
        if kind in _ATOMS or id(value) in self._seen or not depth:
            return
        if is_own and kind in (FunctionType, MethodType, partial, type):  # they lead away from the block
            self._code.append(value)
            return
        self._seen.add(id(value))
        inner: Any = ()
        if kind in _MAPPINGS or kind in _SEQUENCES:
            if len(value) <= _MOST_ITEMS:
                self._containers.append((value, inner := _contents(value), is_own))
        elif isinstance(value, Tensor):
            self._note_tensor(value)
        elif kind in GENERATORS:
            self._note_setting(*(partial(each, value) for each in GENERATORS[kind]))
        else:
            inner = self._parts_of(value)
            is_own &= not isinstance(value, nn.Module)
        for each in inner:
            if type(each) not in _ATOMS:
                self._visit(each, depth - 1, is_own)

    def _parts_of(self, value: Any) -> Sequence[Any]:
        if isinstance(value, MethodType):
            return [value.__self__, value.__func__]
        if isinstance(value, partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, FunctionType):
            return self._referred_to_by(value)
        if isinstance(value, type):
            return _members_of(value)
        parts = _contents(value) if isinstance(value, (tuple, list, dict)) and len(value) <= _MOST_ITEMS else []
        if isinstance(value, nn.Module):  # one around the block. Its metrics may be updated, but no other layer runs.
            metrics = [child for child in value.children() if next(child.parameters(), None) is None]
            self._seen.update((id(own_parameters(value)), *map(id, value.children())))
            parts += [vars(each) for metric in metrics for each in metric.modules()]
        elif isinstance(value, ModuleType) or (_is_of_a_library(type(value)) and type(value) is not SimpleNamespace):
            return parts
        for name, member in vars(type(value)).items() if hasattr(type(value), "__slots__") else ():
            if isinstance(member, MemberDescriptorType) and hasattr(value, name):
                self._note_attribute(value, name)
                parts.append(getattr(value, name))
        return [*parts, getattr(value, "__dict__", None)]

    def _referred_to_by(self, function: FunctionType) -> list[Any]:
        found: list[Any] = [function.__defaults__]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it is empty
                found.append(cell.cell_contents)
                if type(cell.cell_contents) in _ATOMS:
                    self._note_attribute(cell, "cell_contents")
        if not _is_of_a_library(function):
            found += self._note_globals(function.__globals__, _names_in(function.__code__))
        return found

    def _note_tensor(self, tensor: Tensor) -> None:
        """Kernels and `.data` edit without counting a version, so the values are kept."""
        is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
        if not is_plain or tensor.requires_grad or tensor.is_inference():
            return
        if tensor.nbytes <= _SMALL_BYTES or id(tensor) in self._buffers:
            self._tensors.append((tensor, tensor.detach().clone()))

    def after_call(self) -> None:
        """Lets go of the large values that the call has not changed."""
        self._containers = [(each, old, is_own or not _has(each, old)) for each, old, is_own in self._containers]
        self._tensors = [each for each in self._tensors if each[0].nbytes <= _SMALL_BYTES or _differ(*each)]
        self._weights = [each for each in self._weights if _differ(*each)]

    def has_edited(self, weight: Tensor) -> bool:
        return any(each is weight for each, _ in self._weights)

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Inside, all is as it was then. Afterwards all is as it is now."""
        with ExitStack() as back:
            for container, contents, is_ours in self._containers:
                has_changed = not _has(container, contents)
                if has_changed or is_ours:  # any other may be another thread's
                    back.callback(_refill, container, _contents(container))
                if has_changed:
                    _refill(container, contents)
            for tensor, before in self._tensors:
                back.callback(setattr, tensor, "data", tensor.data)
                tensor.data = before.clone()
            for weight, before in self._weights:  # the graph is to see their present values, as on one device
                back.callback(weight.data.copy_, weight.detach().clone())
                weight.data.copy_(before)
            for get, put, value in self._settings:
                back.callback(_set, get, put, get())
                _set(get, put, value)
            yield


def _differ(tensor: Tensor, before: Tensor) -> bool:
    return not tensor.is_meta and not torch.equal(tensor, before)


def _set(get: Callable, put: Callable, value: Any) -> None:
    if get() is not value:  # some cannot be set, such as the slots of a frozen dataclass
        put(value)
