"""Lets the package run from a checkout that is not installed."""

import importlib.util
import os
import sys
from contextlib import suppress
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
_IS_CHECKOUT = not (_PACKAGE / "configs").is_dir()  # Installing moves that folder into the package.

CONFIGS = (_PACKAGE.parent if _IS_CHECKOUT else _PACKAGE) / "configs"


def make_configs_importable() -> None:
    """Registers a checkout's configs folder as the module `lightning_mp.configs`, where Hydra looks for it."""
    if _IS_CHECKOUT:
        spec = importlib.util.spec_from_file_location("lightning_mp.configs", CONFIGS / "__init__.py")
        assert spec is not None and spec.loader is not None
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        vars(sys.modules["lightning_mp"])["configs"] = module
        with suppress(ModuleNotFoundError):  # The strategy works without Hydra.
            spec.loader.exec_module(module)


def child_environment() -> dict[str, str]:
    """Returns this process's environment, extended so that a new Python imports this copy of the package."""
    environment = dict(os.environ)
    if _IS_CHECKOUT:
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_PACKAGE.parent), os.environ.get("PYTHONPATH")]))
    return environment
