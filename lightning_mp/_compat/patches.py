"""Reversible changes to other libraries' objects. They may be undone in any order."""

import functools
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any, Self

_ABSENT = object()


@dataclass(eq=False)
class _Patch:
    value: Any
    before: Any


# Our patches of each attribute, oldest first, by the owner's id and the attribute's name.
_stacks: weakref.WeakValueDictionary[tuple[int, str], deque[_Patch]] = weakref.WeakValueDictionary()


class Patches:
    """A set of patches that ends with `undo` or with a `with` block. All are undone, even if undoing one raises."""

    def __init__(self) -> None:
        self._undo = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def undo(self) -> None:
        self._undo.close()

    def on_undo(self, function: Callable, *args: Any) -> None:
        self._undo.callback(function, *args)

    def enter(self, context: AbstractContextManager) -> None:
        self._undo.enter_context(context)

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Sets an attribute of a module, a class or an instance."""
        patch, stack = _Patch(value, vars(owner).get(name, _ABSENT)), _stacks.setdefault((id(owner), name), deque())
        stack.append(patch)
        self.on_undo(_restore, owner, name, stack, patch)
        setattr(owner, name, value)

    def wrap(self, owner: Any, name: str, wrapper: Callable[[Any], Callable]) -> None:
        """Replaces a function by `wrapper(function)`.

        A later patch, ours or another library's, may still call the replacement after its undo. The call then goes
        straight to the original.
        """
        original = getattr(owner, name)
        current = wrapper(original)

        def switch(*args: Any, **kwargs: Any) -> Any:
            return current(*args, **kwargs)

        def switch_off() -> None:
            nonlocal current
            current = original

        self.on_undo(switch_off)
        self.set(owner, name, functools.update_wrapper(switch, original, updated=()))

    def replace(self, owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
        """Works like `wrap` but adds no frame, for code that Dynamo traces. The wrapper must be harmless after undo."""
        self.set(owner, name, wrapper(getattr(owner, name)))


def _restore(owner: Any, name: str, stack: deque[_Patch], patch: _Patch) -> None:
    index = stack.index(patch)
    del stack[index]
    if index < len(stack):  # a later patch of ours is in force, and will put back what this one has found
        if stack[index].before is patch.value:
            stack[index].before = patch.before
    elif vars(owner).get(name, _ABSENT) is not patch.value:  # another library's later patch must stay
        return
    elif patch.before is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, patch.before)


Listener = Callable[[Callable], Callable]  # takes the function that it must call, and returns its replacement


class Interceptor:
    """The one patch of a function that several parts of the package listen to.

    The function is patched while it has listeners. The newest listener runs first, and they may leave in any order.
    """

    def __init__(self, owner: Any, name: str) -> None:
        self._owner, self._name = owner, name
        self._listeners: list[Listener] = []
        self._patch = Patches()
        self._installed: _Installed | None = None

    def listen(self, patches: Patches, listener: Listener) -> None:
        """Adds a listener until `patches` end."""
        if self._installed is None:
            self._installed = _Installed(getattr(self._owner, self._name))
            self._patch.set(self._owner, self._name, self._installed.entry)
        self._listeners.append(listener)
        patches.on_undo(self._remove, listener)
        self._installed.route_through(self._listeners)

    def without_listeners(self) -> Callable:
        """Returns the function that callers would reach if it were not for this interceptor."""
        current, installed = getattr(self._owner, self._name), self._installed
        return installed.original if installed is not None and current is installed.entry else current

    def _remove(self, listener: Listener) -> None:
        assert self._installed is not None
        self._listeners.remove(listener)
        self._installed.route_through(self._listeners)
        if not self._listeners:
            self._installed = None
            self._patch.undo()


class _Installed:
    """An interceptor's patch. Another library's later patch may keep calling `entry`, even after its removal."""

    def __init__(self, original: Callable) -> None:
        def entry(*args: Any, **kwargs: Any) -> Any:  # a plain function, which binds as a method and Dynamo can trace
            return self.chain(*args, **kwargs)

        self.entry, self.original, self.chain = entry, original, original

    def route_through(self, listeners: list[Listener]) -> None:
        self.chain = functools.reduce(lambda inner, listener: listener(inner), listeners, self.original)


class SharedPatches:
    """Patches that several owners need. They stay in force for as long as any owner keeps the result of `hold`."""

    def __init__(self) -> None:
        self._installers: list[Callable[[Patches], None]] = []
        self._held: Callable[[], Patches | None] = lambda: None

    def installs(self, installer: Callable[[Patches], None]) -> Callable[[Patches], None]:
        """Registers a function that makes some of the patches. It is used as a decorator."""
        self._installers.append(installer)
        return installer

    def hold(self) -> Patches:
        patches = self._held()
        if patches is None:
            patches = Patches()
            weakref.finalize(patches, patches._undo.close).atexit = False
            for install in self._installers:
                install(patches)
            self._held = weakref.ref(patches)
        return patches
