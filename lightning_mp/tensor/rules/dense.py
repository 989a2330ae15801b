"""Products with a sharded matrix: column and row layers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_mp.tensor import products, sequence
from lightning_mp.tensor.descriptions import Aligned, Call, Lowerable, Lowered, Reading, kept, rule
from lightning_mp.tensor.local_call import InputPlacement, LocalCall, Output
from lightning_mp.tensor.placement import Replicate, Shard
from lightning_mp.tensor.redistribute import redistribute, tracked
from lightning_mp.tensor.sharded import Proxy, ShardedTensor, full_tensor


@dataclass(slots=True)
class Dense(Lowerable):
    """x (..., in) times a matrix, plus a bias. `out_axis` is the matrix's axis of output features."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    out_axis: int

    @property
    def operands(self) -> list[Tensor]:
        return [self.x, self.weight] if self.bias is None else [self.x, self.weight, self.bias]

    def readings(self) -> Iterator[Reading]:
        yield Reading(self.x, self.weight, self.bias, 1 - self.out_axis, self.out_axis, kept(self.x.ndim, -1))

    def aligned(self) -> Aligned:
        """Describes the call for a replicated matrix."""
        axes = [kept(self.x.ndim, -1), kept(2, 0, 1), kept(1, 0)][: len(self.operands)]

        def compute(shards: list[Tensor], _: Shard) -> Tensor:
            return F.linear(shards[0], self.as_linear(shards[1]), *shards[2:])

        return Aligned(self.call, self.operands, axes, compute)

    def as_linear(self, local: Tensor) -> Tensor:
        """Returns the matrix's local shard as `F.linear` takes it: (out, in)."""
        return local.t() if self.out_axis else local

    def with_bias(self, y: Tensor, tag: str) -> Tensor:
        """Adds the bias in place to an output that has all the features."""
        return y if self.bias is None else products.add_bias(y, full_tensor(self.bias, tag))

    def lower(self) -> Lowered:
        x: Any = self.x
        weight, operands = self.weight, self.operands
        if not isinstance(weight, ShardedTensor):
            return self.aligned().lower()
        group, axis, cut = weight.sharding
        features, by_tokens = Shard(group, x.ndim - 1, cut), False
        inputs: list[InputPlacement]
        if axis == self.out_axis:
            by_tokens = sequence.is_by_tokens(x, group)
            inputs = [x.sharding if by_tokens else Replicate(group), weight.sharding, Shard(group, 0, cut)]
            function = partial(_column, self.out_axis, by_tokens, Output(features))
        else:
            inputs = [features, weight.sharding, Replicate(group)]
            function = partial(_row, self.out_axis)
        # `by_tokens` and the rule for `matmul` ask whether a shard needs a gradient, which no signature shows.
        is_repeatable = self.call.func is F.linear and not by_tokens
        tag = "the input of {}"
        local_call = LocalCall(inputs[: len(operands)], function, None, lead=1, is_repeatable=is_repeatable, tag=tag)
        return self.with_operands(local_call, operands)


def _column(transposed: int, by_tokens: bool, output: Output, shards: list[Tensor], operands: Sequence[Any]) -> Tensor:
    """Takes an input that is replicated or sharded by tokens, and returns an output that is sharded by features."""
    weight, features = operands[1], output.placement
    matrix, bias = shards[1].t() if transposed else shards[1], shards[2] if len(shards) > 2 else None
    if by_tokens:
        y = sequence.column(operands[0], matrix, bias, weight.label)
    else:
        y = products.column(shards[0], matrix, bias, features.group, weight.label)
    if weight.gathers_output or not features.cut.spread:
        return redistribute(y, features, Replicate(features.group), f"the output of {weight.label}")
    return output.wrap(y, weight.context, f"the output of {weight.label}")


def _row(transposed: int, shards: list[Tensor], operands: Sequence[Any]) -> Tensor:
    """Takes an input that is sharded by features, and returns an output that is replicated or sharded by tokens."""
    x, weight, group = shards[0], operands[1], operands[1].sharding.group
    matrix, bias = shards[1].t() if transposed else shards[1], shards[2] if len(shards) > 2 else None
    scatters = weight.scatters_output and (tracked(x) or tracked(matrix))  # Without a graph it would save no memory.
    if scatters and (tokens := sequence.token_sharding(operands[0], group)) is not None:
        return sequence.row(x, matrix, bias, tokens, weight.label)
    return products.add_bias(products.row(x, matrix, group, f"the output of {weight.label}"), bias)


def dense(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None, out_axis: int) -> Dense | None:
    strided = isinstance(x, Proxy) or (x.layout == torch.strided and not x.is_nested)
    fits = strided and weight.ndim == 2 and x.shape[-1] == weight.shape[1 - out_axis]
    if not fits or (bias is not None and bias.shape != (weight.shape[out_axis],)):
        return None
    return Dense(call, x, weight, bias, out_axis)


@rule("linear")
def _linear(call: Call, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Dense | None:
    return dense(call, input, weight, bias, 0)


@rule("addmm")
def _addmm(call: Call, input: Tensor, mat1: Tensor, mat2: Tensor) -> Dense | None:
    return dense(call, mat1, mat2, input, 1) if mat1.ndim == 2 else None
