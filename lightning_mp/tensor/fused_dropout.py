"""Draws the mask that a GPU's fused dropout would draw for a full tensor, with little memory besides the mask.

The kernel's threads stride over the tensor's memory, each with its own random stream. Pieces that end where all threads
have finished a stride therefore draw, one after the other, what the full tensor draws. torch does not promise that, so
this module tests it once for each device and dtype.
"""

import functools

import torch
from torch import Tensor

from lightning_mp._compat.dispatch import in_fake_mode, without_dispatch_modes
from lightning_mp.tensor.geometry import Geometry

_WIDEST_READ = 8  # elements that a thread takes at once; fewer if the size or the address is no multiple of it
_STRIDES_IN_A_PIECE = 4


def serves(tensor: Tensor) -> bool:
    return tensor.is_cuda


def draw(mask: Tensor, dtype: torch.dtype, p: float, view: Geometry | None) -> Tensor:
    """Returns the mask for a tensor of `dtype` with the layout of `view`, or else of `mask`, which it may fill."""
    if view is not None and (view.offset % _WIDEST_READ or not view.is_dense()):
        return _at_once(view._replace(offset=view.offset % _WIDEST_READ), dtype, mask.device, p)
    size = mask.numel()
    is_short = in_fake_mode() or size % _WIDEST_READ or size < 2 * _piece_size(mask.device)  # a graph has no loop
    if is_short or not _pieces_draw_alike(mask.device, dtype):
        return _at_once(Geometry.of(mask), dtype, mask.device, p)
    return _in_pieces(mask, dtype, p)


def _at_once(geometry: Geometry, dtype: torch.dtype, device: torch.device, p: float) -> Tensor:
    """Runs the kernel once. The draws do not depend on the values, so its input stays uninitialised."""
    memory = torch.empty(geometry.extent(), dtype=dtype, device=device)
    return torch.native_dropout(memory.as_strided(*geometry), p, True)[1]


def _in_pieces(mask: Tensor, dtype: torch.dtype, p: float) -> Tensor:
    """Fills `mask` piece by piece. The last piece takes the remainder, since a short one would use fewer threads."""
    size = _piece_size(mask.device)
    count, remainder = divmod(mask.numel(), size)
    blank = torch.empty(size + remainder, dtype=dtype, device=mask.device)
    for piece in mask.as_strided((mask.numel(),), (1,)).split([size] * (count - 1) + [size + remainder]):
        piece.copy_(torch.native_dropout(blank[: len(piece)], p, True)[1])
    return mask


@functools.cache
def _piece_size(device: torch.device) -> int:
    card = torch.cuda.get_device_properties(device)
    return card.multi_processor_count * card.max_threads_per_multi_processor * _WIDEST_READ * _STRIDES_IN_A_PIECE


@functools.cache
def _pieces_draw_alike(device: torch.device, dtype: torch.dtype) -> bool:
    """Returns whether both ways give the same mask and the same next draw. It restores the random state."""
    devices = [device] if device.type == "cuda" else []
    with without_dispatch_modes():
        rows = 2 * _piece_size(device) // _WIDEST_READ + 1
        mask = torch.empty(rows, _WIDEST_READ, dtype=torch.bool, device=device).T
        with torch.random.fork_rng(devices, device_type="cuda"):
            at_once = _at_once(Geometry.of(mask), dtype, device, 0.5), torch.rand(4, device=device)
        with torch.random.fork_rng(devices, device_type="cuda"):
            in_pieces = _in_pieces(mask, dtype, 0.5), torch.rand(4, device=device)
        return all(map(torch.equal, at_once, in_pieces))
