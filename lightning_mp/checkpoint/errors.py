"""Turns a failed read or write into an error that names the checkpoint."""

import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning_mp.comm.mesh import Mesh

# torch's CPU allocator raises a plain RuntimeError, and `load_state_dict` keeps only an error's text.
_OUT_OF_MEMORY = re.compile(r"out of memory|(can't|cannot) allocate memory|not enough memory|bad_alloc", re.IGNORECASE)


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether memory ran out, which must not be reported as damage to a checkpoint."""
    return isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)) is not None


@contextmanager
def writing(path: Any, mesh: Mesh | None) -> Iterator[None]:
    """Raises on all ranks if the block raises on any. With a mesh, leaving the block is a collective."""
    error = None
    try:
        yield
    except Exception as caught:
        if mesh is not None and mesh.health.broken:  # Another collective would only hide the cause.
            raise
        error = caught
    # After a failed write, `torch.save` raises a RuntimeError of its own.
    cause = error.__context__ if type(error) is RuntimeError and isinstance(error.__context__, OSError) else error
    message = None if cause is None else f"{type(cause).__name__}: {cause}"
    messages = [message] if mesh is None else mesh.world.distinct(message, "writing a checkpoint").values()
    if error is not None and not isinstance(cause, OSError):
        raise error
    if first := next(filter(None, messages), None):
        raise OSError(f"Could not write {path} ({first}). No earlier checkpoint is lost.") from error


@contextmanager
def reading_file(path: Any) -> Iterator[None]:
    """Adds the path to the errors that `torch.load` raises for a single file."""
    try:
        yield
    except (FileNotFoundError, PermissionError):
        raise
    except pickle.UnpicklingError as error:
        raise pickle.UnpicklingError(f"Cannot load {path}. {error}") from None
    except (RuntimeError, EOFError, OSError, KeyError, IndexError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        raise RuntimeError(
            f"{path} is truncated, damaged or not a checkpoint ({_summary(error)}). Use an earlier one."
        ) from error


@contextmanager
def reading_folder(path: Any, file: str) -> Iterator[None]:
    """Reports any error while `file` of a sharded checkpoint is checked as damage to that file."""
    try:
        yield
    except Exception as error:  # A damaged pickle or zip file can raise anything.
        if is_out_of_memory(error):
            raise
        if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
            raise OSError(f"Could not read {file} of {path} ({error}).") from error
        raise RuntimeError(
            f"{path} is truncated or damaged in {file}: {_summary(error)}. Use an earlier one."
        ) from error


def _summary(error: Exception) -> str:
    return str(error).partition("\n")[0][:160] or type(error).__name__
