"""The global random generators of torch, Python and numpy, taken as one."""

import io
import pickle
import random
import zlib
from typing import IO

import numpy as np
import torch

from lightning_mp._compat.recomputation import unrecorded
from lightning_mp.comm.group import Group

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


class RandomState:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def torchs(self) -> list[bytes]:
        """The CPU's state, and then the accelerator's."""
        with unrecorded():
            states = [torch.get_rng_state()]
            if self._device.type != "cpu":
                states.append(torch.get_device_module(self._device).get_rng_state(self._device))
            return [state.numpy().tobytes() for state in states]

    def dump(self) -> bytes:
        state = self.torchs(), random.getstate(), np.random.get_state(legacy=False)
        return pickle.dumps(state, pickle.HIGHEST_PROTOCOL)

    def restore(self, file: IO[bytes]) -> None:
        raw, python, numpy = pickle.load(file)
        states = [torch.frombuffer(bytearray(state), dtype=torch.uint8) for state in raw]
        torch.set_rng_state(states[0])
        if self._device.type != "cpu":
            torch.get_device_module(self._device).set_rng_state(states[1], self._device)
        random.setstate(python)
        if numpy["bit_generator"] == "MT19937":  # numpy reads the key word by word, and much faster from a list
            numpy["state"]["key"] = numpy["state"]["key"].tolist()
        np.random.set_state(numpy)

    def digest(self) -> int:
        """A checksum, the same in every process. It is taken several times a step, so it does without pickling."""
        _, words, spare_normal = random.getstate()
        numpy = np.random.get_state(legacy=False)
        fields = [hash(words), spare_normal, *numpy.pop("state").values(), *numpy.values()]
        raw = [each.tobytes() if isinstance(each, np.ndarray) else str(each).encode() for each in fields]
        return zlib.crc32(b" ".join(self.torchs() + raw))

    def share(self, group: Group, tag: str) -> None:
        """Collective. Every rank takes the first one's."""
        state = group.broadcast_bytes(self.dump() if group.rank == 0 else b"", 0, tag)
        if group.rank > 0:
            self.restore(io.BytesIO(state))
