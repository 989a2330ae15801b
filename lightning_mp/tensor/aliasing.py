"""Makes a result share its operand's memory exactly if it would on one device.

torch chooses between a view and a copy by the strides, and a local shard's strides differ from the full tensor's.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_mp._compat.tensors import is_alias
from lightning_mp.tensor.containers import tensors_in
from lightning_mp.tensor.fallback import name_of
from lightning_mp.tensor.geometry import blank_like, note_view
from lightning_mp.tensor.rules import memory, pointwise, shapes
from lightning_mp.tensor.sharded import ShardedTensor, reject_tracing


def _fix_view(func: Callable, args: tuple, kwargs: dict, result: Any) -> Any:
    """Copies a view that one device would have copied. A view that stays records how it was made."""
    x = args[0] if args else tensors_in(kwargs)[0]
    if not isinstance(x, ShardedTensor) or result is x:
        return result
    if func in shapes.RESHAPES:
        blank, is_view = _blank_if_unlike(x) if func in shapes.MAY_COPY else None, is_alias(result.local, x.local)
        if is_view and blank is not None and not is_alias(blank.reshape(result.sizes), blank):
            x.context.made -= 1  # The view and its clone count as one tensor, like another rank's direct copy.
            result = result.clone()
        elif is_view:
            note_view(result, x, Tensor.reshape, (result.sizes,), {}, None)
            x.context.made += func in shapes.MAY_COPY and _others_may_copy(x)
        if len(result.sizes) == 2:
            result.reshaped_from = x.sizes
    elif func in shapes.DETACHES:
        result.make_view(x.as_lineage())
    else:
        others = kwargs and {name: value for name, value in kwargs.items() if value is not x}
        for piece, view in enumerate(result) if isinstance(result, tuple) else [(None, result)]:  # type: ignore[list-item]
            if isinstance(view, ShardedTensor) and is_alias(view.local, x.local):
                note_view(view, x, func, args[1:], others, piece)
    return result


def fix_cast(func: Callable, args: tuple, kwargs: dict, result: Any) -> Any:
    """Corrects the result of `contiguous`, and of a move to the meta device or to the host."""
    x: Any = args[0] if args else None
    if func is Tensor.contiguous and result is x:  # A shard may be contiguous where the full tensor has gaps.
        blank, layout = _blank_if_unlike(x), kwargs.get("memory_format", torch.contiguous_format)
        if blank is not None and not blank.is_contiguous(memory_format=layout):
            return x.clone(memory_format=layout)
        x.context.made += _others_may_copy(x)
        return x
    if isinstance(result, ShardedTensor) and result.local.is_meta and x is not None and not x.is_meta:
        reject_tracing("it moves one to the meta device")
        return blank_like(result, None).requires_grad_(result.requires_grad)  # It has no values to shard.
    if isinstance(x, ShardedTensor) and x.context.mirrors and func in (Tensor.to, Tensor.cpu):
        # A file writer asks for addresses on all ranks, and then for a host copy on the one rank that saves.
        leaves_device = isinstance(result, ShardedTensor) and result.local.is_cpu and not x.local.is_cpu
        if leaves_device and not result.requires_grad and memory.has_mirror(x):
            return func(memory.mirrored(x, name_of(func)), *args[1:], **kwargs)
    return result


def _others_may_copy(x: Any) -> bool:
    """Returns whether another rank may have copied where this one got a view, as when some shard has a single head.

    A copy gets a serial number and a view gets none. The caller then counts the view, so that the ranks' counts agree.
    """
    return isinstance(x, ShardedTensor) and min(x.sharding.cut.counts) <= 1


def _blank_if_unlike(x: Any) -> Tensor | None:
    """Returns `blank_like(x)`, whose strides decide between a view and a copy as on one device.

    The result is None where the shard's own strides are sure to lead to the same decision, which saves time.
    """
    if not isinstance(x, ShardedTensor):
        return blank_like(x, None)
    root, calls = x.lineage or (x, ())
    if min(root.sharding.cut.counts) <= 1:
        return blank_like(x, None)
    has_strides = min(x.sharding.cut.counts) > 1
    is_alike = not calls or (has_strides and all(call[0] in shapes.LEAVE_NO_GAPS for call in calls))
    return None if is_alike else blank_like(x, None)


# For each torch function whose result needs one: `fix(func, args, kwargs, result)` returns the corrected result.
FIXES: dict[Callable, Callable] = dict.fromkeys(pointwise.CASTS, fix_cast) | dict.fromkeys(shapes.MAY_VIEW, _fix_view)
