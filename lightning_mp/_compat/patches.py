"""Changes to other libraries' objects, each with its undo. They may be undone in any order."""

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
    """They end with `undo`, or at the end of a `with` block. All are undone, also if undoing one raises."""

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
        """`owner` is a module, a class or an instance."""
        patch, stack = _Patch(value, vars(owner).get(name, _ABSENT)), _stacks.setdefault((id(owner), name), deque())
        stack.append(patch)
        self.on_undo(_restore, owner, name, stack, patch)
        setattr(owner, name, value)

    def wrap(self, owner: Any, name: str, wrapper: Callable[[Any], Callable]) -> None:
        """Replace a function by `wrapper(the function)`.

        A later patch, ours or another library's, may still call this one after its undo. It then passes the call on.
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
        """As `wrap`, with no frame in between, for what Dynamo traces. The wrapper must do no harm after its undo."""
        self.set(owner, name, wrapper(getattr(owner, name)))


def _restore(owner: Any, name: str, stack: deque[_Patch], patch: _Patch) -> None:
    place = stack.index(patch)
    del stack[place]
    if place < len(stack):  # a later patch of ours is in force, and will put back what this one has found
        if stack[place].before is patch.value:
            stack[place].before = patch.before
    elif vars(owner).get(name, _ABSENT) is not patch.value:  # another library's later patch must stay
        return
    elif patch.before is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, patch.before)


class SharedPatches:
    """Patches that several parties need. They are in force for as long as anybody keeps the result of `hold`."""

    def __init__(self) -> None:
        self._installers: list[Callable[[Patches], None]] = []
        self._held: Callable[[], Patches | None] = lambda: None

    def installs(self, installer: Callable[[Patches], None]) -> Callable[[Patches], None]:
        """A decorator for a function that makes some of the patches."""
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
