"""Treats the global random generators of torch, Python and NumPy as one state."""

import io
import pickle
import random
import zlib
from collections.abc import Callable
from typing import IO

import numpy as np
import torch

from lightning_mp._compat.generators import is_unused, twister_bytes
from lightning_mp._compat.recomputation import unrecorded
from lightning_mp.comm.group import Group

# How to read and how to set the state of each kind of generator that a user may create.
GENERATORS: dict[type, tuple[Callable, Callable]] = {
    torch.Generator: (torch.Generator.get_state, torch.Generator.set_state),
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.Generator: (lambda g: g.bit_generator.state, lambda g, state: setattr(g.bit_generator, "state", state)),
}


class LibraryStates:
    """A snapshot of Python's and NumPy's states. Most steps draw from neither, so one snapshot serves many steps."""

    def __init__(self, python: tuple, numpy: dict) -> None:
        self._python, self._numpy = python, _flattened(numpy)
        self._twister = twister_bytes() if is_unused(numpy) else None
        self.pickled = pickle.dumps((python, numpy), pickle.HIGHEST_PROTOCOL)
        self.digest = zlib.crc32(f"{hash(python[1])} {python[2]}".encode(), zlib.crc32(self._numpy))

    def refreshed(self) -> "LibraryStates":
        """Returns this snapshot if both states are unchanged, and otherwise a new one."""
        python = random.getstate()
        is_python_same = python == self._python
        if is_python_same and self._twister is not None and self._twister == twister_bytes():
            return self
        numpy = np.random.get_state(legacy=False)
        return self if is_python_same and _flattened(numpy) == self._numpy else LibraryStates(python, numpy)


def _flattened(field: object) -> bytes:
    """Returns NumPy's state as bytes that are equal in every process, which its pickle need not be."""
    if isinstance(field, dict):
        return b" ".join(map(_flattened, field.values()))
    return field.tobytes() if isinstance(field, np.ndarray) else str(field).encode()


class RandomState:
    """Reads, restores and broadcasts the state of the global generators, including that of `device`."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._last = device, LibraryStates(random.getstate(), np.random.get_state(legacy=False))

    def _libraries(self) -> LibraryStates:
        self._last = self._last.refreshed()
        return self._last

    def torch_states(self) -> list[bytes]:
        """Returns the state of torch's CPU generator, followed by the accelerator's if there is one."""
        with unrecorded():
            states = [torch.get_rng_state()]
            if self._device.type != "cpu":
                states.append(torch.get_device_module(self._device).get_rng_state(self._device))
            return [state.numpy().tobytes() for state in states]

    def dump(self) -> bytes:
        """Returns the state in the form that `restore` reads."""
        return pickle.dumps((self.torch_states(), self._libraries().pickled), pickle.HIGHEST_PROTOCOL)

    def restore(self, file: IO[bytes]) -> None:
        raw, libraries = pickle.load(file)
        states = [torch.frombuffer(bytearray(state), dtype=torch.uint8) for state in raw]
        torch.set_rng_state(states[0])
        if self._device.type != "cpu":
            torch.get_device_module(self._device).set_rng_state(states[1], self._device)
        if libraries == self._libraries().pickled:
            return
        python, numpy = pickle.loads(libraries)
        random.setstate(python)
        if numpy["bit_generator"] == "MT19937":  # NumPy reads the key word by word, and much faster from a list
            numpy["state"]["key"] = numpy["state"]["key"].tolist()
        np.random.set_state(numpy)

    def digest(self) -> int:
        """Returns a checksum of the state, which is equal in all processes that have that state."""
        return zlib.crc32(b"".join(self.torch_states()), self._libraries().digest)

    def share(self, group: Group, tag: str) -> None:
        """Broadcasts the state of the group's first rank. All ranks of the group must call it."""
        state = group.broadcast_bytes(self.dump() if group.rank == 0 else b"", 0, tag)
        if group.rank > 0:
            self.restore(io.BytesIO(state))
