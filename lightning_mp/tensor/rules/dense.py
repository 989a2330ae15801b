"""Products with a sharded weight, lookups in a sharded table, and products of activations."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from lightning_mp.comm.group import Group
from lightning_mp.comm.transports.base import HALVES
from lightning_mp.tensor import layerwise
from lightning_mp.tensor.collectives import Shard, copy, direct, gather, reduce_, taps, tracked
from lightning_mp.tensor.sharded import Proxy, ShardedTensor, full_tensor, part, wrap
from lightning_mp.tensor.steps import Aligned, Call, kept, rule


class _Column(Function):
    """Forward: x (..., in) · weight (out, in)ᵀ, and a tap of x for other layers that read it.

    Backward: the input's gradient, with that of the tap, is summed over the ranks while the weight's is computed.
    `group` is None where x is itself a tap. Both cases save the same tensors, as recomputation requires.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, group: Group | None, tag: str) -> Any:
        ctx.group, ctx.tag, ctx.shape = group, tag, x.shape
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return F.linear(x, weight, bias).detach(), None if group is None else x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, tap_grad: Tensor | None) -> Any:
        group, tag = ctx.group, f"gradient of the input of {ctx.tag}"
        if grad is None:
            dx = None if tap_grad is None else reduce_(tap_grad.clone(), group, tag)
            return dx, None, None, None, None
        x, weight = ctx.saved_tensors
        rows, (out, width) = ctx.shape[:-1].numel(), weight.shape
        grad, wait = grad.reshape(rows, out), None
        dx = grad @ weight.conj() if tap_grad is None else tap_grad.reshape(rows, width).addmm(grad, weight.conj())
        if group is not None and torch.is_grad_enabled():
            dx, x = reduce_(dx, group, tag), x if x is None else copy(x, group, tag)
        elif group is not None:
            wait = group.start_all_reduce(dx, tag)
        dw = db = None
        if x is not None:  # in the weight's own memory order, so that it becomes `.grad` without a copy
            x = x.reshape(rows, width).conj()
            dw = grad.t() @ x if weight.is_contiguous() else (x.t() @ grad).t()
        if ctx.needs_input_grad[2]:
            db = grad.sum(0)
        if wait is not None:
            wait()
        return dx.view(ctx.shape), dw, db, None, None


_column = direct(_Column)


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if device != "meta" and torch.is_autocast_enabled(device) else None


def _autocast(tensor: Any, dtype: torch.dtype | None) -> Any:
    cast = dtype is not None and tensor is not None and tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(dtype) if cast else tensor


def _shared_input_linear(x: Tensor, weight: Tensor, bias: Tensor | None, group: Group, tag: str, dtype: Any) -> Tensor:
    if not tracked(x):
        return F.linear(x, weight, bias)
    weight, bias = _autocast(weight, dtype), _autocast(bias, dtype)
    kind = (group, weight.dtype)
    tap = taps.find(x, kind)
    if tap is not None:
        return _column(tap, weight, bias, None, tag)[0]
    y, tap = _column(_autocast(x, dtype), weight, bias, group, tag)
    taps.leave(x, kind, tap)
    return y


@dataclass(slots=True)
class Dense:
    """x (..., in) times a matrix, plus a bias. `out_axis` is the matrix's axis of output features."""

    call: Call
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    out_axis: int

    def aligned(self) -> Aligned:
        """The view of it where the matrix is whole."""
        operands = [t for t in (self.x, self.weight, self.bias) if t is not None]
        axes = [kept(self.x.ndim, -1), kept(2, 0, 1), kept(1, 0)][: len(operands)]

        def compute(parts: list[Tensor], _: Shard) -> Tensor:
            return F.linear(parts[0], parts[1].t() if self.out_axis else parts[1], *parts[2:])

        return Aligned(self.call, operands, axes, compute)

    def run(self) -> Any:
        weight = self.weight
        if not isinstance(weight, ShardedTensor):
            own_samples = any(
                isinstance(t, ShardedTensor) and t.sharding.group.own_samples for t in self.call.tensors()
            )
            return NotImplemented if own_samples else self.aligned().run()
        matrix = weight.local.t() if self.out_axis else weight.local
        dtype = autocast_dtype(matrix)
        if weight.sharding.axis == self.out_axis:
            return self._by_columns(weight, matrix, dtype)
        group, _, cut = weight.sharding
        if group.own_samples:
            y = layerwise.row(full_tensor(self.x), matrix, weight.sharding, weight.label)
        else:
            x = part(self.x, Shard(group, self.x.ndim - 1, cut), f"the input of {weight.label}")
            y = reduce_(F.linear(x, matrix), group, f"the output of {weight.label}")
        return y if self.bias is None else y.add_(_autocast(full_tensor(self.bias, weight.label), dtype))

    def _by_columns(self, weight: ShardedTensor, matrix: Tensor, dtype: torch.dtype | None) -> Tensor:
        (group, _, cut), tag = weight.sharding, weight.label
        x, bias = full_tensor(self.x, tag), self.bias
        if group.own_samples:
            if isinstance(bias, ShardedTensor) and bias.sharding == (group, 0, cut):
                return layerwise.column(x, matrix, bias.local, weight.sharding, tag)
            y = layerwise.column(x, matrix, None, weight.sharding, tag)
            return y if bias is None else y + _autocast(full_tensor(bias, tag), dtype)
        bias = None if bias is None else part(bias, Shard(group, 0, cut), f"the bias of {tag}")
        y = _shared_input_linear(x, matrix, bias, group, tag, dtype)
        sharding = Shard(group, y.ndim - 1, cut)
        if weight.gathers_output or not cut.spread:
            return gather(y, sharding, f"the output of {tag}")
        return wrap(y, sharding, label=f"the output of {tag}")


def _dense(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None, out_axis: int) -> Dense | None:
    strided = isinstance(x, Proxy) or (x.layout == torch.strided and not x.is_nested)
    fits = strided and weight.ndim == 2 and x.shape[-1] == weight.shape[1 - out_axis]
    if not fits or (bias is not None and bias.shape != (weight.shape[out_axis],)):
        return None
    return Dense(call, x, weight, bias, out_axis)


@rule("linear")
def _linear(call: Call, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Dense | None:
    return _dense(call, input, weight, bias, 0)


@rule("addmm")
def _addmm(call: Call, input: Tensor, mat1: Tensor, mat2: Tensor) -> Dense | None:
    return _dense(call, mat1, mat2, input, 1) if mat1.ndim == 2 else None


def _product_axes(a: Tensor, b: Tensor) -> list[list[int | None]]:
    return [kept(a.ndim, -1), kept(b.ndim, -2)]


@rule("matmul __matmul__ mm bmm")
def _matmul(call: Call, a: Tensor, b: Tensor) -> Dense | Aligned | None:
    if b.dtype in HALVES and a.shape == b.shape[::-1] and not (tracked(b) or isinstance(b, torch.nn.Parameter)):
        return None  # a Gram matrix, as in Muon: iterations would amplify the rounding of each rank's term
    if b.ndim == 2:
        return _dense(call, a, b, None, 1)
    return Aligned(call, [a, b], _product_axes(a, b)) if min(a.ndim, b.ndim) >= 2 else None


@rule("baddbmm")
def _baddbmm(call: Call, input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Aligned:
    def compute(parts: list[Tensor], _: Shard) -> Tensor:
        return torch.baddbmm(*parts, beta=beta, alpha=alpha)

    return Aligned(call, [input, batch1, batch2], [kept(input.ndim), *_product_axes(batch1, batch2)], compute)


@rule("einsum")
def _einsum(call: Call, equation: str, *operands: Any) -> Aligned | None:
    operands = tuple(operands[0]) if isinstance(operands[0], (list, tuple)) else operands
    inputs, output = equation.replace(" ", "").replace("...", ".").split("->")
    terms = inputs.split(",")
    dots = [t.ndim - len(term) + 1 for term, t in zip(terms, operands, strict=True)]  # how many axes "..." covers

    def names(term: str, count: int) -> list[Any]:
        return [name for letter in term for name in (range(-count, 0) if letter == "." else letter)]

    result = names(output, max((count for term, count in zip(terms, dots) if "." in term), default=0))
    listed = [names(term, count) for term, count in zip(terms, dots)]
    if any(len(set(each)) != t.ndim or len(each) != t.ndim for each, t in zip(listed, operands)):
        return None
    axes = [[result.index(name) - len(result) if name in result else None for name in each] for each in listed]
    return Aligned(call, operands, axes)


@dataclass(slots=True)
class Lookup:
    indices: Tensor
    table: Tensor
    padding: int | None

    def run(self) -> Any:
        table = self.table
        if not isinstance(table, ShardedTensor) or not table.sharding.cut.complete:
            return NotImplemented
        (group, axis, cut), tag = table.sharding, f"a lookup in {table.label}"
        indices, padding = full_tensor(self.indices, tag), self.padding
        if axis == 0 and padding is not None:
            padding = cut.position(padding, group.rank) if cut.owner(padding) == group.rank else None

        def embed(indices: Tensor, local: Tensor) -> Tensor:
            if axis == 1:
                return F.embedding(indices, local, padding)
            places = cut.positions(indices, group.rank)
            return F.embedding(places.clamp(min=0), local, padding).masked_fill((places < 0).unsqueeze(-1), 0)

        if group.own_samples:
            return layerwise.lookup(indices, table.local, table.sharding, embed, tag)
        y = embed(indices, table.local)
        return reduce_(y, group, tag) if axis == 0 else gather(y, Shard(group, y.ndim - 1, cut), tag)


@rule("embedding")
def _embedding(
    call: Call,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Lookup | None:
    if call.func is not F.embedding or max_norm is not None or scale_grad_by_freq or sparse or weight.ndim != 2:
        return None
    return Lookup(input, weight, None if padding_idx is None else range(weight.shape[0])[padding_idx])
