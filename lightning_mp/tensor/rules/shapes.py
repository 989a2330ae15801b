"""Functions that move elements without computing: reshapes, transposes, indexing, splitting and joining."""

from typing import Any

import torch
from torch import Tensor

from lightning_mp._compat.dispatch import in_fake_mode
from lightning_mp.tensor.descriptions import (
    Aligned,
    Call,
    Composite,
    Description,
    Indexed,
    Joined,
    Reshaped,
    Split,
    functions,
    kept,
    probe,
    rule,
)
from lightning_mp.tensor.placement import Shard
from lightning_mp.tensor.rules.axes import along

_POSITIONS = (int, slice, torch.SymInt)
_RESHAPES = "view reshape flatten unflatten squeeze unsqueeze"
_PERMUTATIONS = "transpose swapaxes swapdims permute movedim moveaxis t T mT"
_SPLITS = "split split_with_sizes chunk tensor_split"
VIEWS = frozenset(functions(f"{_RESHAPES} {_PERMUTATIONS} {_SPLITS} detach"))  # Their arguments never come from data.
MAY_VIEW = VIEWS | frozenset(functions("expand broadcast_to __getitem__ narrow select"))
RESHAPES, LEAVE_NO_GAPS = frozenset(functions(_RESHAPES)), frozenset(functions(f"reshape {_PERMUTATIONS}"))
MAY_COPY, DETACHES = frozenset(functions("reshape flatten")), frozenset(functions("detach"))
_aten = torch.ops.aten
_METHODS: dict[Any, Any] = {
    _aten.view.default: Tensor.view,
    _aten.t.default: Tensor.t,
    _aten.transpose.int: Tensor.transpose,
}


@rule(_RESHAPES)
def _reshape(call: Call, x: Tensor, *args: Any, **kwargs: Any) -> Reshaped | None:
    if "dtype" in kwargs or (args and isinstance(args[0], torch.dtype)):
        return None
    return Reshaped(call, x, call.func(probe(x.shape), *args, **kwargs).shape)


@rule(*_METHODS)
def _as_method(call: Call, x: Tensor, *args: Any) -> Composite:
    """A subclass that wraps a sharded tensor, as a float8 tensor does, calls these operators on it."""
    return Composite(lambda: _METHODS[call.func](x, *args), verbatim=True)


@rule("view_as reshape_as")
def _reshape_as(call: Call, x: Tensor, other: Tensor) -> Composite:
    return Composite(lambda: x.reshape(other.shape))


@rule(_PERMUTATIONS)
def _permute(call: Call, x: Tensor, *args: Any, **kwargs: Any) -> Aligned:
    sizes = range(2, 2 + x.ndim)  # all different, so that the result's shape tells where each axis went
    moved = call.func(probe(sizes), *args, **kwargs).shape
    return Aligned(call, [x], [[moved.index(size) - x.ndim for size in sizes]])


@rule("expand broadcast_to")
def _expand(call: Call, x: Tensor, *args: Any, **kwargs: Any) -> Aligned:
    shape = call.func(probe(x.shape), *args, **kwargs).shape

    def compute(shards: list[Tensor], sharding: Shard) -> Tensor:
        return shards[0].expand(sharding.shape_of(shape, sharding.group.rank))

    return Aligned(call, [x], None, compute, is_repeatable=True)


@rule("expand_as")
def _expand_as(call: Call, x: Tensor, other: Tensor) -> Composite:
    return Composite(lambda: x.expand(other.shape))


@rule("broadcast_tensors")
def _broadcast(call: Call, *tensors: Tensor) -> Composite:
    shape = torch.broadcast_shapes(*(each.shape for each in tensors))
    return Composite(lambda: tuple(each if each.shape == shape else each.expand(shape) for each in tensors))


@rule("repeat tile")
def _repeat(call: Call, x: Tensor, *times: Any) -> Aligned:
    times = tuple(times[0]) if isinstance(times[0], (list, tuple)) else times
    return Aligned(call, [x], [kept(x.ndim, *(d for d in range(-min(x.ndim, len(times)), 0) if times[d] != 1))])


@rule("repeat_interleave")
def _repeat_interleave(call: Call, x: Tensor, repeats: int, dim: int, *, output_size: None = None) -> Composite | None:
    if not isinstance(repeats, int) or output_size is not None:
        return None
    axis = range(x.ndim)[dim]
    shape = (*x.shape[: axis + 1], repeats, *x.shape[axis + 1 :])
    copy = torch.contiguous_format
    return Composite(lambda: x.unsqueeze(axis + 1).expand(shape).clone(memory_format=copy).flatten(axis, axis + 1))


@rule("__getitem__")
def getitem(call: Call, x: Tensor, index: Any) -> Description | None:
    items = list(index) if isinstance(index, tuple) else [index]
    if not all(item is None or item is ... or type(item) in _POSITIONS for item in items):
        return _select_by_tensors(call, x, items)
    probe(x.shape)[index]  # declines an index out of range
    used = sum(item is not None and item is not ... for item in items)
    gap = items.index(...) if ... in items else len(items)
    items[gap : gap + 1] = [slice(None)] * (x.ndim - used)
    if in_fake_mode():  # definite bounds would tie the graph to one length
        return Indexed(call, x, items)
    sizes = iter(x.shape)
    for position, item in enumerate(items):
        if item is not None:
            size = next(sizes)
            items[position] = item % size if isinstance(item, int) else slice(*item.indices(size))
    return Indexed(call, x, items)


def _select_by_tensors(call: Call, x: Tensor, items: list[Any]) -> Aligned | None:
    """Describes advanced indexing, as in `logits[mask]`. The axes after the last indexed one stay as they are."""
    used = 0
    while items[-1] is ... or (isinstance(items[-1], slice) and items[-1] == slice(None)):
        items.pop()
    for item in items:
        if isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8):
            used += item.ndim
        elif isinstance(item, Tensor) or type(item) in _POSITIONS or _is_list_of_positions(item):
            used += 1
        elif item is not None:
            return None
    return along(call, x, range(used))


def _is_list_of_positions(item: Any) -> bool:
    return type(item) is list and all(type(each) is int for each in item)


@rule("narrow")
def _narrow(call: Call, x: Tensor, dim: int, start: int, length: int) -> Description | None:
    probe(x.shape).narrow(dim, start, length)
    start = int(start) if isinstance(start, Tensor) else start
    start = start if start >= 0 else start + x.shape[dim]
    return getitem(call, x, (slice(None),) * (dim % x.ndim) + (slice(start, start + length),))


@rule("select")
def _select(call: Call, x: Tensor, dim: int, index: int) -> Description | None:
    return getitem(call, x, (slice(None),) * range(x.ndim)[dim] + (index if type(index) in _POSITIONS else int(index),))


@rule(_SPLITS)
def _split(call: Call, x: Tensor, how: Any = None, dim: int = 0, **kwargs: Any) -> Split | None:
    pieces = call.func(probe(x.shape), *call.args[1:], **call.kwargs)
    sizes = [piece.shape[dim] for piece in pieces]
    understood = sum(sizes) == x.shape[dim] and "axis" not in kwargs
    return Split(call, x, dim % x.ndim, sizes) if understood else None


@rule("unbind")
def _unbind(call: Call, x: Tensor, dim: int = 0) -> Composite:
    return Composite(lambda: tuple(piece.squeeze(dim) for piece in x.split(1, dim)))


@rule("glu")
def _glu(call: Call, input: Tensor, dim: int = -1) -> Composite | None:
    def gate() -> Tensor:
        value, gate = input.chunk(2, dim)
        return value * gate.sigmoid()

    return Composite(gate) if input.shape[dim] % 2 == 0 else None


@rule("cat concat concatenate")
def _cat(call: Call, tensors: list[Tensor], dim: int = 0, *, axis: int | None = None) -> Joined | None:
    dim = dim if axis is None else axis
    full = [t for t in tensors if t.shape != (0,)]  # a KV cache begins as such a tensor, which `cat` skips
    ndim = full[0].ndim
    others = [[size for d, size in enumerate(t.shape) if d != dim % ndim] for t in full]
    if any(t.ndim != ndim for t in full) or any(each != others[0] for each in others):
        return None
    skipped = [torch.empty(0, dtype=t.dtype, device=t.device) for t in tensors if t.shape == (0,)]  # they set a dtype
    aligned = Aligned(
        call,
        full,
        [kept(ndim, dim)] * len(full),
        (lambda shards, _: torch.cat(skipped + shards, dim)) if skipped else None,
    )
    return None if any(t.dtype != full[0].dtype for t in skipped) and ndim == 1 else Joined(call, aligned, dim % ndim)


@rule("stack")
def _stack(call: Call, tensors: list[Tensor], dim: int = 0) -> Aligned | None:
    ndim = tensors[0].ndim
    new = range(-ndim - 1, 0)[dim]
    axes = [d for d in range(-ndim - 1, 0) if d != new]  # of the result, counted from its end
    return Aligned(call, tensors, [axes] * len(tensors)) if all(t.shape == tensors[0].shape for t in tensors) else None
