"""Changes to other libraries' objects, each with its undo."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Self

_ABSENT = object()


class Patches:
    """They end with `undo`, or at the end of a `with` block."""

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
        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        self.on_undo(_restore, owner, name, value, before)

    def wrap(self, owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
        """Replace an attribute by `wrapper(its present value)`."""
        self.set(owner, name, wrapper(getattr(owner, name)))


def _restore(owner: Any, name: str, ours: Any, before: Any) -> None:
    if vars(owner).get(name) is not ours:  # somebody has patched it since, and their patch must stay
        return
    if before is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, before)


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
