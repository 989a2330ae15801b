"""Summarises the operands of a call, so that ranks can tell whether they are about to compute the same thing."""

import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_mp._compat.dispatch import tree_leaves
from lightning_mp.tensor.records import record_of
from lightning_mp.tensor.sharded import ReplicatedView, ShardedTensor, base_of
from lightning_mp.tensor.sketch import differ, has_values, on_host

Fingerprint = tuple[int, list[list[float]]]
_PLAIN = (bool, int, float, complex, str, slice, range, np.number, torch.dtype, type(None))


def fingerprint(operands: Any, with_values: bool = True) -> Fingerprint:
    """Returns a checksum, and sketches of the floats on a device, whose last bits may differ between ranks."""
    checksum, sketches = 0, []
    for leaf in tree_leaves(operands):
        if isinstance(leaf, (ShardedTensor, ReplicatedView)):
            checksum = zlib.crc32(repr(_describe_sharded(leaf)).encode(), checksum)
        elif with_values and isinstance(leaf, Tensor):
            checksum = zlib.crc32(f"{tuple(leaf.shape)} {leaf.dtype} {leaf.requires_grad}".encode(), checksum)
            if not has_values(leaf):
                continue
            if leaf.is_cpu or not (leaf.is_floating_point() or leaf.is_complex()):
                raw = leaf.detach().resolve_conj().resolve_neg().cpu().contiguous().as_strided((leaf.numel(),), (1,))
                checksum = zlib.crc32(raw.view(torch.uint8).numpy().data, checksum)
            else:
                sketches.append(on_host(leaf))
        elif with_values:
            described = repr(leaf) if isinstance(leaf, _PLAIN) else type(leaf).__name__
            raw_bytes = leaf.tobytes() if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject else b""
            checksum = zlib.crc32(described.encode() + raw_bytes, checksum)
    return checksum, sketches


def sharded_in(operands: Any) -> list[ShardedTensor]:
    return [base_of(each) for each in tree_leaves(operands) if isinstance(each, (ShardedTensor, ReplicatedView))]


def are_alike(first: Fingerprint, other: Fingerprint) -> bool:
    return first[0] == other[0] and not any(differ(a, b) for a, b in zip(first[1], other[1]))


def _describe_sharded(tensor: ShardedTensor | ReplicatedView) -> tuple:
    base, record = base_of(tensor), record_of(tensor)
    calls = () if base.lineage is None else base.lineage.calls
    view = [(func.__name__, args, kwargs, piece) for func, args, kwargs, piece in calls]
    geometry = tensor.geometry if isinstance(tensor, ReplicatedView) else None
    name = tensor.label if record is None else record.name
    return name, tuple(tensor.shape), tensor.dtype, tensor.requires_grad, view, geometry
