"""The first rank of a replica hands the others its batch and its random state, so that they cannot differ."""

import hashlib
import io
import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_mp.comm.group import Group
from lightning_mp.tensor.sharded import memory_order

_INLINE_BYTES = 4096  # smaller tensors travel inside the pickle
_ALIGNMENT = 64


def _raw(tensor: Tensor) -> Tensor:
    """The bytes of a tensor without gaps, in the order of its memory."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


class _Packer(pickle.Pickler):
    """Leaves out large tensors. `exact` says whether they are laid out as the receivers' will be: sums over the
    same numbers in another layout may round otherwise, and the ranks' weights would drift apart."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.large: list[Tensor] = []
        self.exact = True
        self._numbers: dict[int, int] = {}

    def persistent_id(self, value: Any) -> Any:
        if type(value) is not Tensor or value.layout != torch.strided or value.is_nested or value.is_quantized:
            return None
        if id(value) in self._numbers:
            return self._numbers[id(value)]
        self._numbers[id(value)] = len(self._numbers)
        order = memory_order(value, -1) or tuple(range(value.ndim))
        dense = value.detach().resolve_conj().resolve_neg().permute(order).contiguous().cpu()
        self.exact &= not value.is_cpu or (dense.data_ptr() == value.data_ptr() and dense.data_ptr() % _ALIGNMENT == 0)
        inline = _raw(dense).numpy().tobytes() if dense.nbytes <= _INLINE_BYTES else None
        if inline is None:
            self.large.append(dense)
        return tuple(value.shape), order, value.dtype, value.requires_grad, value.is_cpu, inline


class _Unpacker(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, handover: "Handover", large: Iterator[Tensor] | None) -> None:
        super().__init__(file)
        self._handover, self._large = handover, large
        self._tensors: list[Tensor] = []

    def persistent_load(self, description: Any) -> Tensor:
        if isinstance(description, int):
            return self._tensors[description]
        shape, order, dtype, requires_grad, is_cpu, inline = description
        device = self._handover.device
        tensor = torch.empty_permuted(shape, order, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
        if inline:
            _raw(tensor).copy_(torch.frombuffer(bytearray(inline), dtype=torch.uint8))
        elif inline is None and self._large is not None:
            _raw(tensor).copy_(_raw(next(self._large)))
        elif inline is None:
            self._handover.group.broadcast_(_raw(tensor), 0, "handing over the batch")
        self._tensors.append((tensor if is_cpu else tensor.to(device)).requires_grad_(requires_grad))
        return self._tensors[-1]


def fingerprint(batch: Any) -> int | None:
    """Equal for equal tensors and strings, whichever process made them."""
    file = io.BytesIO()
    packer = _Packer(file)
    packer.fast = True  # no memo, which would tell equal strings apart by identity
    try:
        packer.dump(batch)
    except Exception:
        return None
    parts = [file.getvalue(), *(_raw(tensor).numpy().tobytes() for tensor in packer.large)]
    return int.from_bytes(hashlib.sha1(b"".join(parts), usedforsecurity=False).digest()[:8])


class Handover:
    def __init__(self, group: Group, device: torch.device) -> None:
        self.group, self.device = group, device

    def randomness(self) -> None:
        if self.group.rank == 0:
            self.group.broadcast_bytes(self._random_state(), 0, "the start of a step")
        else:
            self._restore(io.BytesIO(self.group.broadcast_bytes(b"", 0, "the start of a step")))

    def batch(self, batch: Any) -> Any:
        """The first rank's batch. It brings the random state along."""
        what = "handing over the batch"
        if self.group.rank > 0:
            file = io.BytesIO(self.group.broadcast_bytes(b"", 0, what))
            self._restore(file)
            return _Unpacker(file, self, None).load() if file.tell() < len(file.getbuffer()) else batch
        file = io.BytesIO()
        packer = _Packer(file)
        try:
            packer.dump(batch)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            rank_zero_warn(f"The batch cannot be pickled ({error}), so each rank uses its own. They must be equal.")
            self.group.broadcast_bytes(self._random_state(), 0, what)
            return batch
        self.group.broadcast_bytes(self._random_state() + file.getvalue(), 0, what)
        for tensor in packer.large:
            self.group.broadcast_(_raw(tensor), 0, what)
        return batch if packer.exact else _Unpacker(io.BytesIO(file.getvalue()), self, iter(packer.large)).load()

    def _random_state(self) -> bytes:
        states = [torch.get_rng_state()]
        if self.device.type != "cpu":
            states.append(torch.get_device_module(self.device).get_rng_state(self.device))
        raw = [state.numpy().tobytes() for state in states]
        return pickle.dumps((raw, random.getstate(), np.random.get_state(legacy=False)), pickle.HIGHEST_PROTOCOL)

    def _restore(self, file: io.BytesIO) -> None:
        raw, python, numpy = pickle.load(file)
        states = [torch.frombuffer(bytearray(state), dtype=torch.uint8) for state in raw]
        torch.set_rng_state(states[0])
        if self.device.type != "cpu":
            torch.get_device_module(self.device).set_rng_state(states[1], self.device)
        random.setstate(python)
        np.random.set_state(numpy)
