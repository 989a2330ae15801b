"""A sketch is a few random projections of a tensor, by which ranks compare values without sending them.

The relative distance between two sketches is about that between the tensors. Reordering the elements changes a sketch
as much as changing their values does.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from lightning_mp._compat.dispatch import any_autocast, is_transformed, without_autocast
from lightning_mp._compat.tensors import is_batched

LENGTH = 8
_PRIME = (1 << 31) - 1
_SMALL = 1 << 8  # up to this many elements are projected by a single product
_CHUNK = 1 << 22  # elements converted at a time, since a mask may be too large to hold as floats
# The relative difference that non-deterministic kernels may cause between the results of equal inputs.
_ROUNDING = {torch.bfloat16: 1e-2, torch.float16: 3e-3, torch.float32: 3e-5, torch.float64: 1e-11}
_DETERMINISTIC = {dtype: min(each, _ROUNDING[torch.float32]) for dtype, each in _ROUNDING.items()}


def has_values(tensor: Any) -> bool:
    """Returns whether it is an ordinary, dense, non-empty tensor whose elements can be read."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or not tensor.numel():
        return False
    is_special = tensor.is_meta or tensor.is_nested or tensor.is_quantized
    return not (is_special or is_transformed(tensor) or is_batched(tensor))


def sketch(tensor: Tensor, may_be_mask: bool = True) -> Tensor:
    """Returns the sketch on the tensor's device, without waiting for it. `may_be_mask=False` saves a copy."""
    if any_autocast():
        with without_autocast():
            return _sketch(tensor.detach(), may_be_mask)
    return _sketch(tensor.detach(), may_be_mask)


def _sketch(x: Tensor, may_be_mask: bool) -> Tensor:
    if not may_be_mask and x.dtype in _ROUNDING and x.is_contiguous():  # the common case: a layer's input
        return _projected(x)
    if 0 in x.stride():  # an expanded axis only repeats its values
        x = x[tuple(slice(None) if stride else 0 for stride in x.stride())]
    flat = (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).contiguous().view(-1)
    if not may_be_mask and flat.dtype in _ROUNDING:
        return _projected(flat)
    if len(flat) <= _CHUNK:
        return _projected(_as_floats(flat))
    return _projected(torch.cat([_projected(_as_floats(chunk)) for chunk in flat.split(_CHUNK)]))


def _as_floats(flat: Tensor) -> Tensor:
    if flat.is_floating_point():  # a mask's huge negative numbers would drown all other values
        return (flat if flat.dtype in _ROUNDING else flat.float()).clamp(min=-1e3)
    if flat.dtype == torch.bool:
        return flat.float()
    return (flat.long() * 40_503 % 65_521).float()  # an index that is off by one matters as much as any other


def _projected(x: Tensor) -> Tensor:
    """Projects a contiguous tensor. A large one is folded into a matrix first, so that few coefficients are needed."""
    size = x.numel()
    width, of_rows, last = _coefficients(size, x.dtype, x.device)
    if of_rows is None:
        return last.mv(x.view(-1))
    if rest := size % width:
        flat = x.view(-1)
        return last.mv(torch.cat([flat[:-rest].view(-1, width).mv(of_rows), flat[-rest:]]))
    return last.mv(x.view(-1, width).mv(of_rows))


@lru_cache(maxsize=256)
def _coefficients(size: int, dtype: torch.dtype, device: torch.device) -> tuple[int, Tensor | None, Tensor]:
    if size <= _SMALL:
        return size, None, _random_matrix(_SMALL, dtype, device)[:, :size]
    width = 1 << (size.bit_length() + 1) // 2
    matrix = _random_matrix(2 * width, dtype, device)
    return width, matrix[-1, -width:], matrix[:, : size // width + size % width]


@lru_cache(maxsize=64)
def _random_matrix(columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Builds coefficients from an integer hash, which all devices compute alike. They are scaled to suit float16."""
    with torch.inference_mode(False):
        index = torch.arange(1, LENGTH * columns + 1, device=device) * 1_103_515_245 % _PRIME
        hashed = index * index % _PRIME * index % _PRIME
        return ((hashed % 256 - 127.5) / (1 << 7 + columns.bit_length() // 2)).to(dtype).view(LENGTH, columns)


def rounding(tensor: Tensor) -> float:
    """Returns the relative difference that rounding may cause between ranks in this tensor, in eager code."""
    if tensor.is_cpu and (exact := _DETERMINISTIC.get(tensor.dtype)):
        return exact
    dtype, device = tensor.dtype.to_real(), tensor.device.type
    if dtype not in _ROUNDING:
        return 0.0
    if dtype == torch.float64 or device == "cpu" or torch.are_deterministic_algorithms_enabled():
        return _DETERMINISTIC[dtype]
    if torch.is_autocast_enabled(device):
        return max(_ROUNDING[dtype], _ROUNDING[torch.get_autocast_dtype(device)])
    # TF32 has float16's precision. Convolutions use it by default, and `cudnn.benchmark` may pick another algorithm on
    # each rank.
    is_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32" or torch.backends.cudnn.benchmark
    return max(_ROUNDING[dtype], _ROUNDING[torch.float16] if is_tf32 else 0.0)


def on_host(tensor: Tensor) -> list[float]:
    """Returns the sketch followed by its `rounding`, as `roll_call.differ` takes it. This waits for the device."""
    return [*sketch(tensor).tolist(), rounding(tensor)]


def distance(first: Sequence[float], other: Sequence[float]) -> float:
    """Returns the distance between two sketches, relative to their size.

    It is 0 if neither is finite, and NaN if one is.
    """
    sizes = math.hypot(*first), math.hypot(*other)
    if first == other or not any(map(math.isfinite, sizes)):
        return 0.0
    return math.dist(first, other) / max(sizes) if all(map(math.isfinite, sizes)) else math.nan


def differ(first: list[float], other: list[float]) -> bool:
    """Returns whether two sketches differ by more than rounding. The last item of each is that tolerance."""
    return not distance(first[:-1], other[:-1]) <= first[-1]
