"""Functions that work along some axes and leave the others alone: reductions, softmax, norms, sorting."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_mp.comm.transports.base import HALVES
from lightning_mp.tensor import cut as cuts
from lightning_mp.tensor.descriptions import Aligned, Call, kept, rule
from lightning_mp.tensor.fallback import name_of
from lightning_mp.tensor.placement import Replicate
from lightning_mp.tensor.redistribute import redistribute, tracked
from lightning_mp.tensor.sharded import ShardedTensor

Dims = int | Sequence[int] | None


def listed(dim: Dims, ndim: int) -> list[int]:
    dims = [] if dim is None else [dim] if isinstance(dim, int) else dim
    return [range(ndim)[d] for d in dims or range(ndim)]


def along(call: Call, x: Tensor, dims: Sequence[int]) -> Aligned:
    """Describes a call that mixes the `dims` of `x`. Other operands, such as a norm's weight, span only those axes."""
    operands = call.tensors()
    assert operands[0] is x
    return Aligned(call, operands, [kept(x.ndim, *dims), *([None] * t.ndim for t in operands[1:])])


@rule("softmax softmin cumsum cumprod logcumsumexp")
def _scan(call: Call, input: Tensor, dim: int, *args: Any, dtype: Any = None, _stacklevel: int = 0) -> Aligned:
    return along(call, input, [dim])


@rule("sort argsort")
def _sort(call: Call, x: Tensor, dim: int = -1, descending: bool = False, *, stable: Any = None) -> Aligned:
    return along(call, x, [dim])


@rule("topk")
def _topk(call: Call, x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Aligned:
    return along(call, x, [dim])


@rule("index_select")
def _index_select(call: Call, x: Tensor, dim: int, index: Tensor) -> Aligned:
    return along(call, x, [dim])


@rule("scatter scatter_add scatter_reduce scatter_ scatter_add_ scatter_reduce_")
def _scatter(call: Call, input: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any) -> Aligned | None:
    operands, axes = call.tensors(), kept(input.ndim, dim)
    if any(t.ndim != input.ndim or any(a is not None and t.shape[a] != input.shape[a] for a in axes) for t in operands):
        return None
    return Aligned(call, operands, [axes] * len(operands), in_place=name_of(call.func).endswith("_"))


@rule("flip")
def _flip(call: Call, x: Tensor, *given: Any, dims: Dims = None) -> Aligned:
    if given:  # as in `x.flip(0, 1)` or `x.flip([0, 1])`
        dims = given[0] if len(given) == 1 else given
    return along(call, x, listed(dims, x.ndim))


@rule("roll")
def _roll(call: Call, x: Tensor, shifts: Any, dims: Dims = None) -> Aligned:
    return along(call, x, listed(dims, x.ndim))


@rule("tril triu")
def _triangle(call: Call, x: Tensor, diagonal: int = 0) -> Aligned:
    return along(call, x, [-2, -1])


@rule("pad")
def _pad(call: Call, x: Tensor, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Aligned:
    return along(call, x, [-1 - i // 2 for i, amount in enumerate(pad) if amount or mode != "constant"])


@rule("normalize")
def _normalize(call: Call, x: Tensor, p: float = 2, dim: Dims = 1, eps: float = 0, out: None = None) -> Aligned:
    return along(call, x, listed(dim, x.ndim))


def reduction(call: Call, x: Tensor, dim: Dims, keepdim: bool, reduce: Callable | None = None) -> Aligned:
    """Describes a reduction. `reduce(tensor, dims, keepdim)` reduces a shard, and then the ranks' results."""
    dims = listed(dim, x.ndim)
    left = [d for d in range(x.ndim) if keepdim or d not in dims]
    axes = [None if d in dims else left.index(d) - len(left) for d in range(x.ndim)]

    def across(x: ShardedTensor) -> Any:
        assert reduce is not None
        group = x.sharding.group
        partial = reduce(x.local.float() if x.dtype in HALVES else x.local, dims, True)
        sharding = x.sharding._replace(cut=cuts.even(group.size, group.size))
        result = reduce(
            redistribute(partial, sharding, Replicate(group), f"{name_of(call.func)} of {x.label}"), dims, keepdim
        )
        if name_of(call.func) == "mean":
            result = result / math.prod(x.shape[d] for d in dims)
        return result.to(call.on([x.local.new_ones((1,) * x.ndim)]).dtype) if x.dtype in HALVES else result

    return Aligned(call, [x], [axes], across=across if reduce else None)


@rule("sum mean")
def _sum(call: Call, x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Aligned:
    return reduction(call, x, dim, keepdim, torch.sum if dtype is None and x.is_floating_point() else None)


@rule("amax amin")
def _extreme(call: Call, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Aligned:
    # Equal maxima divide the gradient among them, and a rank does not know the other ranks' maxima.
    return reduction(call, x, dim, keepdim, None if tracked(x) else getattr(torch, name_of(call.func)))


@rule("max min")
def _max(call: Call, x: Tensor, dim: Any = None, keepdim: bool = False) -> Aligned:
    if isinstance(dim, Tensor):
        return Aligned(call, [x, dim])
    reduces_all = dim is None and not tracked(x)
    return reduction(call, x, dim, keepdim, getattr(torch, f"a{name_of(call.func)}") if reduces_all else None)


@rule("any all")
def _logical(call: Call, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Aligned | None:
    if dim is not None and not isinstance(dim, int):
        return None
    return reduction(call, x, dim, keepdim, getattr(torch, name_of(call.func)) if x.dtype == torch.bool else None)


@rule("argmin prod")
def _other_reduction(call: Call, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Aligned:
    return reduction(call, x, dim, keepdim)


@rule("var std")
def _spread(call: Call, x: Tensor, dim: Dims, *, keepdim: bool = False, **kwargs: Any) -> Aligned | None:
    known = not isinstance(dim, bool) and set(kwargs) <= {"unbiased", "correction"}
    return reduction(call, x, dim, keepdim) if known else None


@rule("vector_norm")
def _vector_norm(
    call: Call, x: Tensor, ord: Any = 2, dim: Dims = None, keepdim: bool = False, **kwargs: Any
) -> Aligned:
    plain = all(value is None for value in kwargs.values()) and (0 < ord < math.inf or (ord > 0 and not tracked(x)))
    reduce = (lambda t, dims, keep: torch.linalg.vector_norm(t, ord, dims, keep)) if plain else None
    return reduction(call, x, dim, keepdim, reduce)


@rule("norm")
def _norm(
    call: Call, x: Tensor, p: Any = "fro", dim: Dims = None, keepdim: bool = False, **kwargs: Any
) -> Aligned | None:
    if call.func is torch.linalg.norm or p == "nuc":  # norms of matrices
        return None
    return _vector_norm(call, x, 2 if p in ("fro", None) else p, dim, keepdim, **kwargs)
