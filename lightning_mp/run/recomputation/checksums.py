"""Checks that a block's second run saves the same tensors for the backward pass as its first run did.

The gradients depend on the second run only through those tensors. The block's output cannot serve, since torch stops
the second run once it has the last of them.

A checksum is longer than a sketch (`tensor/sketch.py`): it has one number for each row. So one infinity spoils only its
row, and the checksum's norm is precise enough to show a factor of 1% among bfloat16's rounding errors.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from lightning_mp._compat.autograd import after_backward_pass, in_backward_pass, next_node_number
from lightning_mp._compat.dispatch import unobserved, without_subclasses
from lightning_mp._compat.recomputation import (
    has_own_values,
    is_result_of_running_kernel,
    multiplies_coarsely,
    source_of,
)
from lightning_mp._compat.tensors import version_or_zero
from lightning_mp.run.recomputation.values import SMALL_BYTES

# A checksum has one number for each row of this many elements. The width is aligned and divides no usual size, so
# rows differ even where a tensor repeats itself.
_WIDTH = 8 * 127
# The relative difference that counts as rounding. A GPU gets more, since its kernels may add in any order.
_ROUNDING = {torch.float64: 1e-11, torch.float32: 1e-5, torch.float16: 2**-11, torch.bfloat16: 2**-8}
_GPU_FACTOR = 8


def raise_cannot_repeat(block: str, finding: str) -> NoReturn:
    raise RuntimeError(
        f"activation_checkpointing cannot repeat {block}: {finding}, so the gradients would be wrong. Something that "
        "the block reads has changed since its forward pass and could not be put back, such as an input that was "
        "modified by an inplace operation, an iterator, or a value from outside Python. Pass that value to the block "
        "as an argument and leave it unchanged, or give activation_checkpointing globs of the other blocks."
    )


class _Saved(NamedTuple):
    """The record of one tensor that autograd has saved."""

    identity: Hashable  # its shape and dtype, and for a weight which one it is
    order: list[int]  # the axes in the order in which they are read, without those that are only broadcast
    checksum: Tensor | None
    weight: Tensor | None = None  # kept alive, so that no other tensor gets its id


class SavedTensors:
    """Records the tensors that one run of a block saves.

    `weights` are the ids of the block's weights. A second run gets the record of the first as `first`.
    """

    def __init__(
        self, checker: "Checker", block: str, weights: Collection[int], first: "SavedTensors | None" = None
    ) -> None:
        self.block, self.saved, self.rounding = block, list[_Saved](), 0.0
        self._checker, self._weights, self._first = checker, weights, first
        self._known: dict[Hashable, Tensor] = {}  # several layers save the same tensor
        self._result_saved_at = -1  # autograd's node number when an operator last saved its own result

    @torch.compiler.disable
    def note(self, tensor: Tensor) -> None:
        """Records the next saved tensor. In a second run it must have the shape and dtype that it had in the first."""
        index = len(self.saved)
        first = self._first.saved[index] if self._first is not None and index < len(self._first.saved) else None
        with unobserved(), without_subclasses():
            if not has_own_values(tensor):
                self.saved.append(_Saved(None, [], None))
                return
            # Reading a large weight would cost more than all else. Its version shows whether it has been edited.
            source = source_of(tensor, self._weights) if tensor.nbytes > SMALL_BYTES else None
            weight, view = source or (None, None)
            identity, strides = (tensor.shape, tensor.dtype, id(weight), view), tensor.stride()
            if first is not None and first.identity != identity:
                raise_cannot_repeat(
                    self.block, f"its second run saved another tensor than its first, of {tuple(tensor.shape)}"
                )
            self.rounding = max(self.rounding, _rounding_of(tensor))
            order = sorted((axis for axis in range(tensor.ndim) if strides[axis]), key=lambda axis: -strides[axis])
            order = order if first is None else first.order
            # After its result a kernel saves by-products, such as CTC's table, which may be partly uninitialised.
            is_by_product = not tensor.requires_grad and self._result_saved_at == next_node_number()
            if is_result_of_running_kernel(tensor):
                self._result_saved_at = next_node_number()
            has_checksum = weight is None and not is_by_product and _is_data(tensor)
            checksum = self._checksum(tensor.detach(), order) if has_checksum else None
            self.saved.append(_Saved(identity, order, checksum, weight))

    def _checksum(self, tensor: Tensor, order: list[int]) -> Tensor:
        sizes, strides = [tensor.shape[axis] for axis in order], [tensor.stride(axis) for axis in order]
        values = tensor.as_strided(sizes, strides)
        layout = values.numel() if values.is_contiguous() else (*sizes, *strides)
        memory = StorageWeakRef(tensor.untyped_storage()), tensor.storage_offset(), version_or_zero(tensor)
        key = *memory, layout, tensor.dtype, tensor.is_conj(), tensor.is_neg()
        if key not in self._known:
            self._known[key] = self._checker.checksum(values)
        return self._known[key]


def _is_data(tensor: Tensor) -> bool:
    """Returns whether the tensor holds data. Kernels also save workspaces and seeds, which may be uninitialised."""
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        return tensor.numel() > 0 and tensor.dtype != torch.float4_e2m1fn_x2
    return tensor.dtype in (torch.int8, torch.int16, torch.int32, torch.int64) and tensor.numel() > 2


def _rounding_of(tensor: Tensor) -> float:
    dtype = tensor.dtype.to_real() if tensor.is_complex() else tensor.dtype
    if dtype == torch.float32 and multiplies_coarsely(tensor.device):
        dtype = torch.float16  # TF32 has as many digits
    return _ROUNDING.get(dtype, 0.0) * (1 if tensor.is_cpu else _GPU_FACTOR)


class Checker:
    """Computes checksums and compares them on the device. The host waits for that once, when a backward pass ends."""

    def __init__(self) -> None:
        self._vectors: dict[tuple, Tensor] = {}
        self._pending: list[tuple[Any, partial]] = []  # an event, and the verdict that can be read after it

    def checksum(self, tensor: Tensor) -> Tensor:
        """Multiplies each row of the flattened tensor by a random unit vector.

        The last row is split into shorter ones, so that a small tensor also gets a checksum of many numbers.
        """
        flat = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).reshape(-1)
        if not flat.is_floating_point() and flat.dtype != torch.bool:
            flat = flat.long() * 40_503 % 65_521  # an index that is off by one matters as much as any other
        flat = flat if flat.dtype in _ROUNDING else flat.float()
        if len(flat) <= _WIDTH // 8:
            return flat.clone()
        if len(flat) <= _WIDTH:
            matrices = flat[: len(flat) // 8 * 8].view(-1, 8), flat[-8:].view(1, 8)
        else:
            rows = (len(flat) - 1) // _WIDTH
            matrices = flat[: rows * _WIDTH].view(rows, _WIDTH), flat[-_WIDTH:].view(-1, 8)
        checksum = flat.new_empty(sum(map(len, matrices)))
        for matrix, part in zip(matrices, checksum.split([*map(len, matrices)])):
            torch.mv(matrix, self._unit_vector(matrix), out=part)  # autocast leaves a call with `out` alone
        return checksum

    def _unit_vector(self, matrix: Tensor) -> Tensor:
        if (key := (matrix.shape[1], matrix.dtype, matrix.device)) not in self._vectors:
            drawn = torch.randn(key[0], generator=torch.Generator().manual_seed(0), dtype=torch.float64, device="cpu")
            drawn += drawn.sign()  # a factor near zero would hide its element
            self._vectors[key] = (drawn / drawn.norm()).to(matrix)
        return self._vectors[key]

    def compare(self, first: SavedTensors, second: SavedTensors) -> None:
        """Raises if the runs differ: at once for tensors on the CPU, and after the backward pass for those on a GPU."""
        if len(second.saved) < len(first.saved):
            raise_cannot_repeat(first.block, "its second run saved fewer tensors than its first")
        by_device: dict[torch.device, dict] = defaultdict(dict)
        for old, new in zip(first.saved, second.saved):
            if old.checksum is not None and new.checksum is not None:
                by_device[old.checksum.device][id(old.checksum), id(new.checksum)] = old, new
        for device, pairs in by_device.items():
            olds, news = zip(*pairs.values())
            with unobserved():
                norms = _norms([each.checksum for each in olds], [each.checksum for each in news])
                verdict = partial(_judge, first, olds, norms.to("cpu", non_blocking=True))
            if device.type == "cpu":
                verdict()
            else:
                self._pending.append((torch.accelerator.current_stream(device).record_event(), verdict))
        if in_backward_pass():
            after_backward_pass(self._wait)
        else:
            self._wait()

    def _wait(self) -> None:
        """Waits for the pending comparisons. The device meanwhile works on the rest of the backward pass."""
        pending, self._pending = self._pending, []
        for event, verdict in pending:
            if not event.query():
                event.synchronize()
            verdict()


def _norms(olds: list[Tensor], news: list[Tensor]) -> Tensor:
    """Returns a row for each pair of checksums: both norms, and that of their difference, without infs and NaNs."""
    table = torch.cat([*olds, *news, *news]).double().view(3, -1)  # (3, the length of all checksums)
    table[2] -= table[0]
    table.masked_fill_(~table[2].isfinite(), 0)
    return torch.stack([torch.linalg.vector_norm(part, dim=1) for part in table.split([*map(len, olds)], dim=1)])


def _judge(first: SavedTensors, saved: tuple[Any, ...], norms: Tensor) -> None:
    for ((shape, dtype, *_), _, checksum, _), (old, new, difference) in zip(saved, norms.tolist()):
        # Rounding can flip a few entries of a mask or an index completely, so those get a wider tolerance.
        allowed = old * (first.rounding if dtype.is_floating_point or dtype.is_complex else first.rounding**0.5)
        # Rounding errors mostly cancel in the norm of many elements, so the norms get a tighter tolerance.
        if difference > allowed or abs(new - old) > allowed * (1 / 4 + 4 / len(checksum) ** 0.5):
            finding = f"a tensor of shape {tuple(shape)} differs by {difference / max(old, new):.2g} of its norm"
            raise_cannot_repeat(first.block, f"in its second run {finding}")
