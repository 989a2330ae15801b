"""The global random generators of torch, Python and numpy, taken as one."""

import io
import pickle
import random
import zlib
from collections.abc import Callable
from typing import IO

import numpy as np
import torch

from lightning_mp._compat.generators import raw_state
from lightning_mp._compat.recomputation import unrecorded
from lightning_mp.comm.group import Group

# How to read and how to set the state of each kind that a user may make.
GENERATORS: dict[type, tuple[Callable, Callable]] = {
    torch.Generator: (torch.Generator.get_state, torch.Generator.set_state),
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.Generator: (lambda g: g.bit_generator.state, lambda g, state: setattr(g.bit_generator, "state", state)),
}


class _Libraries:
    """Python's and numpy's states at one time. Most steps draw from neither, so these are seldom read."""

    def __init__(self) -> None:
        self.raw, python, numpy = raw_state(), random.getstate(), np.random.get_state(legacy=False)
        self.pickled = pickle.dumps((python, numpy), pickle.HIGHEST_PROTOCOL)
        fields = [hash(python[1]), python[2], *numpy.pop("state").values(), *numpy.values()]
        self.digest = zlib.crc32(b" ".join(map(_as_bytes, fields)))


def _as_bytes(field: object) -> bytes:
    return field.tobytes() if isinstance(field, np.ndarray) else str(field).encode()


class RandomState:
    def __init__(self, device: torch.device) -> None:
        self._device, self._last = device, _Libraries()

    def _libraries(self) -> _Libraries:
        if self._last.raw is None or self._last.raw != raw_state():
            self._last = _Libraries()
        return self._last

    def torchs(self) -> list[bytes]:
        """The CPU's state, and then the accelerator's."""
        with unrecorded():
            states = [torch.get_rng_state()]
            if self._device.type != "cpu":
                states.append(torch.get_device_module(self._device).get_rng_state(self._device))
            return [state.numpy().tobytes() for state in states]

    def dump(self) -> bytes:
        return pickle.dumps((self.torchs(), self._libraries().pickled), pickle.HIGHEST_PROTOCOL)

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
        if numpy["bit_generator"] == "MT19937":  # numpy reads the key word by word, and much faster from a list
            numpy["state"]["key"] = numpy["state"]["key"].tolist()
        np.random.set_state(numpy)

    def digest(self) -> int:
        """A checksum, the same in every process."""
        return zlib.crc32(b"".join(self.torchs()), self._libraries().digest)

    def share(self, group: Group, tag: str) -> None:
        """Collective. Every rank takes the first one's."""
        state = group.broadcast_bytes(self.dump() if group.rank == 0 else b"", 0, tag)
        if group.rank > 0:
            self.restore(io.BytesIO(state))
