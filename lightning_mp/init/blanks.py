"""A *blank* is an element that nothing has initialised yet. It holds a marker: NaN, or an unlikely integer."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lightning_mp.init.edit_log import Edit, evaluate
from lightning_mp.tensor.sharded import local_tensor


def blank(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Returns a CPU tensor of blanks."""
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    tensor.view(-1).view(torch.uint8).fill_(0xFF if dtype.is_floating_point or dtype.is_complex else 0x7B)
    return tensor


def marked(value: Tensor) -> Tensor:
    """Returns a mask of the elements that hold the marker."""
    if value.is_floating_point() or value.is_complex():
        return value.isnan()
    value = value.view(torch.uint8) if value.dtype == torch.bool else value
    return value == blank((1,), value.dtype).item()


def has_blanks(tensor: Tensor, edits: Sequence[Edit]) -> bool:
    """Returns whether the local shard has any blanks. `edits` are those of the tensor's edit log."""
    local = local_tensor(tensor).detach()
    if local.is_meta or not local.numel():
        return local.is_meta
    if local.is_floating_point() or local.is_complex():
        return bool(local.sum().isnan() and local.isnan().any())
    # In an 8 or 16-bit integer the marker is a likely value too. So a few markers count only after partial writes.
    in_pieces = any(edit.is_partial for edit in edits) and not any(edit.overwrites for edit in edits)
    is_sure = local.dtype == torch.bool or local.element_size() > 2 or in_pieces
    return bool(marked(local).any() if is_sure else marked(local).all())


def evaluate_around_blanks(edits: Sequence[Edit], value: Tensor, real: Callable[[Tensor], Tensor]) -> Tensor:
    """Works as `evaluate` does, but keeps blanks that an edit such as `sign_` or `add_` would turn into numbers."""
    for edit in edits:
        lost = None if edit.writes else marked(value)
        value = evaluate([edit], value, real)
        if lost is not None:
            raw = value.view(torch.uint8) if value.dtype == torch.bool else value
            raw[lost] = blank((1,), raw.dtype)
    return value
