"""Reacts to another package's import without importing it, which would be slow and have side effects."""

import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from lightning_utilities.core import rank_zero


def when_imported(package: str, callback: Callable[[], None]) -> None:
    """Calls `callback` once the package has been imported, which may be now."""
    if sys.modules.get(package) is not None:
        callback()
    else:
        sys.meta_path.insert(0, _Finder(package, callback))


class _Finder:
    """Lets the other finders locate the package, and calls the callback after it has loaded."""

    def __init__(self, package: str, callback: Callable[[], None]) -> None:
        self._package, self._callback, self._is_searching = package, callback, False

    def find_spec(self, name: str, *_: Any, **__: Any) -> Any:
        if name != self._package or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name and self in sys.meta_path:
                    sys.meta_path.remove(self)
                    self._callback()

            spec.loader.exec_module = exec_module
        return spec


@contextmanager
def keeping_the_users_logger() -> Iterator[None]:
    """Keeps `pytorch_lightning`'s logger while `lightning` is imported. Both log through the one imported last."""
    before = rank_zero.log if sys.modules.get("pytorch_lightning") is not None else None
    yield
    rank_zero.log = before or rank_zero.log
