"""Lets the package run from a checkout that is not installed."""

import os
import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
_IS_CHECKOUT = not (_PACKAGE / "configs").is_dir()  # Installing moves that folder into the package.

CONFIGS = (_PACKAGE.parent if _IS_CHECKOUT else _PACKAGE) / "configs"


class _ConfigsFinder(MetaPathFinder):
    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        return spec_from_file_location(name, CONFIGS / "__init__.py") if name == "lightning_mp.configs" else None


def make_configs_importable() -> None:
    """Lets a checkout's configs folder be imported as `lightning_mp.configs`, where Hydra looks for it."""
    if _IS_CHECKOUT:
        sys.meta_path.insert(0, _ConfigsFinder())


def child_environment() -> dict[str, str]:
    """Returns this process's environment, extended so that a new Python imports this copy of the package."""
    environment = dict(os.environ)
    if _IS_CHECKOUT:
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_PACKAGE.parent), os.environ.get("PYTHONPATH")]))
    return environment
