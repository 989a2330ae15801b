"""Which releases of torch are tested, and what happens on the others."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch

OLDEST, NEWEST = (2, 11), (2, 16)

_RANGE = f"{OLDEST[0]}.{OLDEST[1]} to {NEWEST[0]}.{NEWEST[1]}"
_REMEDY = (
    f"It is tested on torch {_RANGE}: "
    f'`pip install "torch>={OLDEST[0]}.{OLDEST[1]},<{NEWEST[0]}.{NEWEST[1] + 1}"`, or look for a newer lightning_mp.'
)


def _release() -> tuple[int, ...]:
    return tuple(map(int, torch.__version__.split(".")[:2]))


def is_untested() -> bool:
    return _release() > NEWEST


def untested_notice() -> str:
    return (
        f"lightning_mp is tested on torch {_RANGE}, and this is {torch.__version__}. A quick check of the internals "
        "that it depends on has passed. Compare a few steps with one device before a long run."
    )


def _cannot_run(reason: str) -> str:
    return f"lightning_mp cannot run on torch {torch.__version__}: {reason}. {_REMEDY}"


@contextmanager
def explained_imports() -> Iterator[None]:
    """Wraps the package's imports. It rejects an old torch, and blames a missing name on an untested new one."""
    if _release() < OLDEST:
        raise ImportError(_cannot_run("it is too old"))
    try:
        yield
    except (ImportError, AttributeError, KeyError) as error:
        lacks_a_package = isinstance(error, ModuleNotFoundError) and not str(error.name).startswith("torch.")
        if lacks_a_package or not is_untested():
            raise
        raise ImportError(_cannot_run(f"something that it depends on is gone ({error})")) from error


def require(probes: Mapping[str, Callable[[], None]]) -> None:
    """Runs the probes, each of which raises if torch misbehaves, and raises an error that names the first to fail."""
    for name, probe in probes.items():
        try:
            with warnings.catch_warnings(action="ignore"):
                probe()
        except Exception as error:
            reason = f"the check of {name} has failed ({type(error).__name__}: {error})"
            raise RuntimeError(_cannot_run(reason)) from error
