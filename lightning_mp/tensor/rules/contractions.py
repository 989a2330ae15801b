"""Products of two tensors with any axes: batched matrix products, and `einsum`.

Either factor may be a stack of matrices, such as the weights of all experts. Sharded along an axis that the result
keeps, it is a column layer. Sharded along one that is summed, it is a row layer.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_mp._compat.operators import scaled_mm
from lightning_mp.comm.transports.base import HALVES
from lightning_mp.tensor.containers import tensors_in
from lightning_mp.tensor.descriptions import Aligned, Axes, Call, Composite, Lowered, Reading, kept, rule
from lightning_mp.tensor.placement import Shard
from lightning_mp.tensor.products import autocast_dtype, autocast_to, sum_in_order
from lightning_mp.tensor.redistribute import tracked
from lightning_mp.tensor.rules.dense import Dense, dense
from lightning_mp.tensor.sharded import ShardedParameter, ShardedTensor, full_tensor, to_local


@dataclass(slots=True)
class Contraction(Aligned):
    """A product whose factors are its last two operands."""

    summed: Sequence[tuple[int, int]] = ()  # the pairs of axes that are summed over, one of each factor
    multiply: Callable[[Tensor, Tensor], Tensor] | None = None  # the product, if the call does more than that
    finish: Callable[[Tensor], Tensor] | None = None  # the rest of such a call, after the all-reduce
    multiple: int = 1  # as in `Reading`

    def readings(self) -> Iterator[Reading]:
        for of_weight in (1, 0):
            x, weight = self.operands[-1 - of_weight], self.operands[of_weight - 2]
            x_axes, weight_axes = self.axes_of(-1 - of_weight), self.axes_of(of_weight - 2)
            shared = {axis for axis, size in zip(x_axes, x.shape) if size > 1}
            free = [d for d, axis in enumerate(weight_axes) if axis is not None and axis not in shared]
            inputs = {pair[of_weight]: pair[1 - of_weight] - x.ndim for pair in self.summed}
            if free and inputs:
                in_axis, out_axis = _features(list(inputs), weight), _features(free, weight)
                y_axis: Any = weight_axes[out_axis]
                yield Reading(x, weight, None, in_axis, out_axis, x_axes, inputs[in_axis], y_axis, None, self.multiple)

    def lower(self) -> Lowered:
        factors: Any = self.operands[-2:]
        sharded = [index for index in (0, 1) if isinstance(factors[index], ShardedTensor)]
        if not sharded:
            return Aligned.lower(self)
        if any(count % self.multiple for index in sharded for count in factors[index].sharding.cut.counts):
            return None
        index = max(sharded, key=lambda i: (isinstance(factors[i], ShardedParameter), factors[i].numel()))  # a weight
        pair = next((pair for pair in self.summed if pair[index] == factors[index].sharding.axis), None)
        if pair is not None:
            return Composite(partial(self._sum, factors[index], pair))
        if len({self.axes_of(i - 2)[factors[i].sharding.axis] for i in sharded}) == 1:
            return Aligned.lower(self)
        return Composite(partial(self._run_with_one_sharded, index))

    def _run_with_one_sharded(self, index: int) -> Any:
        """All-gathers the other factor, which is sharded along another axis of the result."""
        factors: Any = self.operands[-2:]
        factors = [each if i == index else full_tensor(each, factors[index].label) for i, each in enumerate(factors)]
        return Aligned(self.call, [*self.operands[:-2], *factors], self.axes, self.compute).run()

    def _sum(self, lead: ShardedTensor, pair: tuple[int, int]) -> Any:
        (group, _, cut), factors = lead.sharding, self.operands[-2:]
        if min(cut.counts) < 2 or not lead.is_floating_point():  # That rank's summand would have other strides.
            return NotImplemented
        shards = [to_local(t, Shard(group, d, cut), f"the input of {lead.label}") for t, d in zip(factors, pair)]
        summand = self.call.on(shards) if self.multiply is None else self.multiply(*shards)
        total = sum_in_order(summand, group, f"the output of {lead.label}")
        return total if self.finish is None else self.finish(total)


def _features(axes: list[int], weight: Tensor) -> int:
    """Returns the outermost of these axes, which has the heads. It avoids axis 0, which in a stack has the experts."""
    return min(axes, key=lambda d: (weight.shape[d] == 1, d == 0, d))


def _product_axes(a: Tensor, b: Tensor) -> list[Axes]:
    return [kept(a.ndim, -1), kept(b.ndim, -2)]


def _inner(a: Tensor, b: Tensor) -> list[tuple[int, int]]:
    return [(a.ndim - 1, b.ndim - 2)] if a.shape[-1] == b.shape[-2] else []


def _is_gram_in_half(a: Tensor, b: Tensor) -> bool:
    """Detects `x @ x.T` in half precision, as in Muon, which would amplify the rounding of each rank's summand."""
    is_weight = tracked(b) or isinstance(b, nn.Parameter)
    return b.dtype in HALVES and not is_weight and a.shape == (*b.shape[:-2], *b.shape[:-3:-1])


@rule("matmul __matmul__ mm bmm")
def _matmul(call: Call, a: Tensor, b: Tensor) -> Dense | Aligned | None:
    is_weight_first = a.ndim == 2 and isinstance(a, nn.Parameter) and not isinstance(b, nn.Parameter)
    if b.ndim == 2 and not is_weight_first:
        return None if _is_gram_in_half(a, b) else dense(call, a, b, None, 1)
    if min(a.ndim, b.ndim) < 2:
        return None
    return Contraction(call, [a, b], _product_axes(a, b), summed=[] if _is_gram_in_half(a, b) else _inner(a, b))


@rule("baddbmm")
def _baddbmm(call: Call, input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Aligned:
    def compute(shards: list[Tensor], _: Shard) -> Tensor:
        return torch.baddbmm(*shards, beta=beta, alpha=alpha)

    def finish(total: Tensor) -> Tensor:
        addend = autocast_to(full_tensor(input, "baddbmm"), autocast_dtype(total))
        return (total if alpha == 1 else total.mul_(alpha)).add_(addend, alpha=beta)

    axes = [kept(input.ndim), *_product_axes(batch1, batch2)]
    summed = _inner(batch1, batch2) if beta != 0 and not _is_gram_in_half(batch1, batch2) else []
    return Contraction(call, [input, batch1, batch2], axes, compute, summed=summed, multiply=torch.bmm, finish=finish)


@rule(scaled_mm)
def _scaled_mm(call: Call, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, **options: Any) -> Aligned | None:
    """The kernel takes `a` by rows and `b` by columns, in multiples of 16. A scale is a number, or one for each."""
    if tensors_in(options) or options.get("out_dtype") not in (torch.float32, *HALVES):
        return None

    def compute(shards: list[Tensor], _: Any = None) -> Tensor:
        of_a, of_b, x, y = shards
        return scaled_mm(x.contiguous(), y.t().contiguous().t(), of_a.contiguous(), of_b.contiguous(), **options)

    def multiply(x: Tensor, y: Tensor) -> Tensor:
        return compute([full_tensor(scale_a, "a scale"), full_tensor(scale_b, "a scale"), x, y])

    axes = [kept(scale_a.ndim), kept(scale_b.ndim), *_product_axes(a, b)]
    return Contraction(
        call, [scale_a, scale_b, a, b], axes, compute, summed=_inner(a, b), multiply=multiply, multiple=16
    )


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
    if len(operands) != 2:
        return Aligned(call, operands, axes)
    (a, b), (first, second) = operands, listed
    pairs = [(d, second.index(name)) for d, name in enumerate(first) if name in second and name not in result]
    return Contraction(call, operands, axes, summed=[(i, j) for i, j in pairs if a.shape[i] == b.shape[j]])
