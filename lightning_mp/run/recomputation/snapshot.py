"""Saves the Python state that a block can reach before a call, and rewinds that state for the block's second run.

The state is a list of containers with their contents. It covers the attributes of the block's modules, the objects
among its arguments (a KV cache), what its hooks, classes and functions refer to (a list of auxiliary losses), random
generators, and the settings of torch that a `with` block around the model may have changed. Tensors are left to
`values.py`. If the second run reads something that the snapshot has missed, `checksums.py` raises an error.
"""

import io
import operator
import random
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache, partial
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.backends import cuda

from lightning_mp._compat.modules import PARAMETRIZATION_CACHE, all_modules, own_buffers, own_parameters
from lightning_mp.run.random_state import GENERATORS
from lightning_mp.run.recomputation.iterators import RecordedIterator
from lightning_mp.run.recomputation.values import SMALL_BYTES, Values

_CONTAINERS: tuple[Any, ...] = (OrderedDict, dict, list, deque, set)
_ATOMS = frozenset({bool, int, float, str, bytes, type(None), ModuleType, torch.dtype, torch.device, torch.Size})
_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "lightning", "lightning_fabric", "pytorch_lightning"}
_LIBRARIES = (_LIBRARIES | {"lightning_mp"}) - {"__main__"}
_DEPTH, _MOST_ITEMS = 6, 10_000  # anything deeper or longer is assumed to be a dataset, and is not saved


class _Variable(NamedTuple):
    """A container of one value that has a getter and a setter, such as a global or a random generator's state."""

    get: Callable[[], Any]
    put: Callable[[Any], Any]


_SETTINGS = [
    _Variable(random.getstate, random.setstate),
    _Variable(np.random.get_state, np.random.set_state),
    _Variable(torch.get_default_dtype, torch.set_default_dtype),
    _Variable(cuda.flash_sdp_enabled, cuda.enable_flash_sdp),  # these choose the attention kernel on a CPU too
    _Variable(cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
    _Variable(cuda.math_sdp_enabled, cuda.enable_math_sdp),
    _Variable(cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
]


def _contents(container: Any) -> list:
    """Lists a container's items, with a mapping's keys before its values. A class counts as a dict of attributes."""
    if type(container) is dict or type(container) is OrderedDict:  # most are a module's empty tables of hooks
        return [*container, *container.values()] if container else []
    if type(container) is _Variable:
        return [container.get()]
    if isinstance(container, np.ndarray):
        return [container.tobytes()]
    if isinstance(container, type):
        return [*vars(container), *vars(container).values()]
    base = _base_of(cast(Hashable, type(container)))
    return [*base.keys(container), *base.values(container)] if issubclass(base, dict) else [*base.__iter__(container)]


@lru_cache(maxsize=1024)
def _base_of(kind: type) -> Any:
    """Returns the built-in container that `kind` derives from, or None. Unlike overrides, its methods are harmless."""
    return next(base for base in _CONTAINERS if issubclass(kind, base)) if issubclass(kind, _CONTAINERS) else None


def _are_same(container: Any, present: list, contents: list) -> bool:
    if not present or type(container) is np.ndarray:
        return present == contents
    return len(present) == len(contents) and all(map(operator.is_, present, contents))


def _restore(container: Any, contents: list) -> None:
    if not _are_same(container, _contents(container), contents):
        _refill(container, contents)


def _restore_all(pairs: list[tuple[Any, list]]) -> None:
    for container, contents in reversed(pairs):  # a global or a base class may be listed twice
        _restore(container, contents)


def _refill(container: Any, contents: list) -> None:
    base, items = _base_of(cast(Hashable, type(container))), zip(contents, contents[len(contents) // 2 :])
    if type(container) is _Variable:
        container.put(contents[0])
    elif isinstance(container, np.ndarray):
        container[...] = np.frombuffer(contents[0], container.dtype).reshape(container.shape)
    elif isinstance(container, type):
        wanted, present = dict(items), dict(vars(container))
        for name in present.keys() - wanted.keys():
            delattr(container, name)
        for name, value in wanted.items():
            if name not in present or present[name] is not value:
                setattr(container, name, value)
    else:
        base.clear(container)
        if issubclass(base, dict):
            for key, value in items:
                base.__setitem__(container, key, value)
        else:
            (base.update if base is set else base.extend)(container, contents)


def _substituted(value: Any, substitutes: dict[int, Any]) -> Any:
    """Replaces a value, or the items of a tuple, by their substitutes. Mutable containers are refilled elsewhere."""
    if not isinstance(value, tuple):
        return substitutes.get(id(value), value)
    items = [_substituted(item, substitutes) for item in value]
    return value if all(map(operator.is_, items, value)) else getattr(value, "_make", type(value))(items)


def _substituted_contents(container: Any, contents: list, substitutes: dict[int, Any]) -> list:
    if type(container) is _Variable:  # a generator's state is a long tuple, which is not worth searching
        return [substitutes.get(id(contents[0]), contents[0])]
    return [_substituted(item, substitutes) for item in contents]


@lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[str, ...]:
    """Returns the names of the globals and attributes that a function, or one nested in it, mentions.

    This is a last resort. Checksums cannot see that a second run appends to a global list, so such globals must be
    saved, and saving all of a script's globals would copy its datasets. `co_names` is a documented attribute that does
    not depend on the bytecode. `inspect.getclosurevars` would miss nested functions.
    """
    inner = (name for each in code.co_consts if isinstance(each, CodeType) for name in _names_in(each))
    return (*code.co_names, *inner)


def _is_of_a_library(value: Any) -> bool:
    if isinstance(value, ModuleType):  # any installed package, such as a logger's, but not the user's own modules
        name, file = (str(vars(value).get(key)) for key in ("__name__", "__file__"))
        return name.partition(".")[0] in _LIBRARIES or "-packages" in file
    return str(getattr(value, "__module__", "")).partition(".")[0] in _LIBRARIES


@lru_cache(maxsize=1024)
def _is_opaque(kind: type) -> bool:
    """Returns whether it is a library's class that manages its own state, unlike a bag such as `threading.local`."""
    return _is_of_a_library(kind) and any(name == "__call__" or name[0] != "_" for name in dir(kind))


@lru_cache(maxsize=1024)
def _is_foreign_iterator(kind: type) -> bool:
    """Returns whether it is a generator or a library's iterator, whose position cannot be saved and restored."""
    return issubclass(kind, Iterator) and _is_of_a_library(kind) and not issubclass(kind, io.IOBase)


class Snapshot:
    """The state before one call of a block that runs on `device`. The tensors in it are handed to `values`.

    The block *owns* what its modules and arguments hold. What it reaches through code may be shared with other threads.
    """

    def __init__(self, block: nn.Module, args: tuple, kwargs: dict, values: Values, device: torch.device) -> None:
        self._args, self._kwargs, self.values, self._device = args, kwargs, values, device
        self._iterators: dict[int, RecordedIterator] = {}  # by the id of the original
        self._seen: set[int] = set()
        # Each entry is a container, its contents before the call, and whether the call owns it or has changed it.
        self._containers: list[tuple[Any, list, bool]] = []
        for get, put in _SETTINGS:
            self._note_variable(get, put)
        for parameter in block.parameters():
            self._note_attribute(parameter, "requires_grad")
        modules = all_modules(block)
        self._seen.update(map(id, modules))
        self._buffers = {id(each) for module in modules for each in own_buffers(module).values()}
        self._code: list[Any] = [*{type(module) for module in modules}, *self._note_globals(*PARAMETRIZATION_CACHE)]
        self._visit((args, kwargs), 2 * _DEPTH, is_own=True)  # a cache may hold caches that hold layers
        for module in modules:
            self._visit(vars(module), _DEPTH, is_own=True)
        for each in self._code:
            self._visit(each, _DEPTH, is_own=False)
        del self._seen, self._buffers, self._code

    def _note_variable(self, get: Callable, put: Callable) -> None:
        self._containers.append((_Variable(get, put), [get()], True))

    def _note_attribute(self, owner: Any, name: str) -> None:
        self._note_variable(partial(getattr, owner, name), partial(setattr, owner, name))

    def _note_globals(self, table: dict, names: Sequence[str]) -> list[Any]:
        """Records and returns the globals in `table` that have one of the `names`.

        The user's Python modules among them are searched too, which finds a value such as `config.scale`.
        """
        tables, found = [table], []
        for each in tables:
            for name in filter(each.__contains__, names):
                if not isinstance(value := each[name], ModuleType):
                    self._note_variable(partial(each.get, name), partial(each.__setitem__, name))
                    found.append(value)
                elif not _is_of_a_library(value) and not any(vars(value) is known for known in tables):
                    tables.append(vars(value))
        return found

    def _visit(self, value: Any, depth: int, is_own: bool) -> None:
        """Saves `value` if it is mutable, and then the objects that it refers to, down to `depth` levels."""
        kind = type(value)
        if kind in _ATOMS or id(value) in self._seen or not depth:
            return
        if is_own and issubclass(kind, (FunctionType, MethodType, partial, type)):  # visited later, as not owned
            self._code.append(value)
            return
        self._seen.add(id(value))
        inner: Any = ()
        if (base := _base_of(cast(Hashable, kind))) is not None:
            if base.__len__(value) <= _MOST_ITEMS:
                self._containers.append((value, contents := _contents(value), is_own))
                inner = contents if kind is base else [*contents, *self._parts_of(value)]
        elif kind is np.ndarray:
            if value.nbytes <= SMALL_BYTES and not value.dtype.hasobject:
                self._containers.append((value, _contents(value), is_own))
        elif isinstance(value, Tensor):
            self.values.note(value, is_own, id(value) in self._buffers)
        elif kind in GENERATORS:
            self._note_variable(*(partial(each, value) for each in GENERATORS[kind]))
        elif _is_foreign_iterator(cast(Hashable, kind)):
            self._iterators[id(value)] = RecordedIterator(value, self._device)
        else:
            inner = self._parts_of(value)
            is_own &= not isinstance(value, nn.Module)
        for each in inner:
            if type(each) not in _ATOMS:
                self._visit(each, depth - 1, is_own)

    def _parts_of(self, value: Any) -> Sequence[Any]:
        """Returns the objects that `value` refers to, and saves its slots, closure cells or class attributes."""
        if isinstance(value, MethodType):
            return [value.__self__, value.__func__]
        if isinstance(value, partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, FunctionType):
            return self._referred_to_by(value)
        if isinstance(value, type):
            return self._members_of(value)
        parts = list(value) if isinstance(value, tuple) and len(value) <= _MOST_ITEMS else []
        if isinstance(value, nn.Module):  # of a module outside the block, only attributes and metrics are saved
            metrics = [child for child in value.children() if next(child.parameters(), None) is None]
            self._seen.update((id(own_parameters(value)), *map(id, value.children())))
            parts += [vars(each) for metric in metrics for each in metric.modules()]
        elif isinstance(value, ModuleType) or _is_opaque(cast(Hashable, type(value))):
            return parts
        for name, member in vars(type(value)).items() if hasattr(type(value), "__slots__") else ():
            if isinstance(member, MemberDescriptorType) and hasattr(value, name):
                self._note_variable(partial(member.__get__, value), partial(member.__set__, value))  # a frozen one too
                parts.append(getattr(value, name))
        return [*parts, getattr(value, "__dict__", None)]

    def _members_of(self, cls: type) -> list[Any]:
        bases = [base for base in cls.__mro__ if not _is_of_a_library(base)]
        self._containers += [(base, _contents(base), False) for base in bases]
        return [each for base in bases for name, each in vars(base).items() if name == "__call__" or name[:2] != "__"]

    def _referred_to_by(self, function: FunctionType) -> list[Any]:
        found: list[Any] = [function.__defaults__]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it is empty
                found.append(cell.cell_contents)
                self._note_attribute(cell, "cell_contents")
        if not _is_of_a_library(function):
            found += self._note_globals(function.__globals__, _names_in(function.__code__))
        return found

    @contextmanager
    def recording(self) -> Iterator[tuple[tuple, dict]]:
        """Surrounds the first run, and yields its arguments. Inside, each iterator is replaced by its recorder."""
        self._substitute(self._iterators)
        try:
            yield _substituted(self._args, self._iterators), self._kwargs
        finally:
            self._substitute({id(each): each.original for each in self._iterators.values()})
            for each in self._iterators.values():
                each.is_recording = False

    def _substitute(self, substitutes: dict[int, Any]) -> None:
        if substitutes:
            for container, _, _ in self._containers:
                _restore(container, _substituted_contents(container, _contents(container), substitutes))

    def after_call(self) -> None:
        """Notes what the first run has changed, since the second run will change it again."""
        self._containers = [
            (each, old, is_own or not _are_same(each, _contents(each), old)) for each, old, is_own in self._containers
        ]
        self.values.after_call()

    @contextmanager
    def rewound(self) -> Iterator[tuple[tuple, dict]]:
        """Surrounds the second run, and yields its arguments.

        Inside, the state is as it was before the first run. On exit the present state is put back.
        """
        with ExitStack() as undo:
            substitutes: dict[int, Any] = self.values.rewind(undo)
            substitutes |= {key: undo.enter_context(each.replaying()) for key, each in self._iterators.items()}
            undo.callback(_restore_all, afterwards := list[tuple[Any, list]]())
            for container, old, is_own in self._containers:
                present, wanted = _contents(container), old and _substituted_contents(container, old, substitutes)
                has_changed = not _are_same(container, present, wanted)
                if is_own or has_changed:  # any other container is left as it is, since another thread may be using it
                    afterwards.append((container, present))
                if has_changed:
                    _refill(container, wanted)
            yield _substituted(self._args, substitutes), self._kwargs
