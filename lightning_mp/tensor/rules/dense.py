"""Products with a sharded matrix."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_mp.tensor import products, sequence
from lightning_mp.tensor.placement import Replicate, Shard
from lightning_mp.tensor.products import autocast_dtype, autocast_to
from lightning_mp.tensor.redistribute import redistribute, tracked
from lightning_mp.tensor.sharded import Proxy, ShardedTensor, full_tensor, sharding_of, to_local, wrap, wrap_sized
from lightning_mp.tensor.shortcuts import Shortcut
from lightning_mp.tensor.steps import Aligned, Call, Reading, kept, rule


@dataclass(slots=True)
class Dense:
    """x (..., in) times a matrix, plus a bias. `out_axis` is the matrix's axis of output features."""

    call: Call
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    out_axis: int

    def readings(self) -> Iterator[Reading]:
        yield Reading(self.x, self.weight, self.bias, 1 - self.out_axis, self.out_axis, kept(self.x.ndim, -1))

    def aligned(self) -> Aligned:
        """The view of it where the matrix is whole."""
        operands = [t for t in (self.x, self.weight, self.bias) if t is not None]
        axes = [kept(self.x.ndim, -1), kept(2, 0, 1), kept(1, 0)][: len(operands)]

        def compute(parts: list[Tensor], _: Shard) -> Tensor:
            return F.linear(parts[0], parts[1].t() if self.out_axis else parts[1], *parts[2:])

        return Aligned(self.call, operands, axes, compute)

    def as_linear(self, local: Tensor) -> Tensor:
        """This rank's part of the matrix as `F.linear` takes it: (out, in)."""
        return local.t() if self.out_axis else local

    def run(self) -> Any:
        weight = self.weight
        if not isinstance(weight, ShardedTensor):
            return self.aligned().run()
        return self._column(weight) if weight.sharding.axis == self.out_axis else self._row(weight)

    def _column(self, weight: ShardedTensor) -> Tensor:
        """An input that is replicated, or sharded by tokens, gives an output that is sharded by features."""
        (group, _, cut), name, matrix = weight.sharding, weight.label, self.as_linear(weight.local)
        x: Any = self.x if sequence.is_by_tokens(self.x, group) else full_tensor(self.x, name)
        bias = None if self.bias is None else to_local(self.bias, Shard(group, 0, cut), f"the bias of {name}")
        if isinstance(x, ShardedTensor):
            y = sequence.column(x, matrix, bias, name)
        else:
            y = products.column(x, matrix, bias, group, name)
        features = Shard(group, y.ndim - 1, cut)
        if weight.gathers_output or not cut.spread:
            return redistribute(y, features, Replicate(group), f"the output of {name}")
        return wrap(y, features, label=f"the output of {name}")

    def _row(self, weight: ShardedTensor) -> Tensor:
        """An input that is sharded by features gives a partial sum."""
        (group, _, cut), name = weight.sharding, weight.label
        x = to_local(self.x, Shard(group, self.x.ndim - 1, cut), f"the input of {name}")
        matrix = self.as_linear(weight.local)
        scatters = weight.scatters_output and (tracked(x) or tracked(matrix))  # without a graph it would save nothing
        if scatters and (tokens := sequence.shares_of(self.x, group)) is not None:
            return sequence.row(x, matrix, self.bias, tokens, name)
        return self.with_bias(products.row(x, matrix, group, f"the output of {name}"), name)

    def again(self, result: Any) -> Shortcut | None:
        """For a layer whose operands lie as they are needed."""
        weight: Any = self.weight
        if self.call.func is not F.linear or self.call.kwargs or not isinstance(weight, ShardedTensor):
            return None
        group, axis, cut = weight.sharding
        if axis == 1:
            fits = sharding_of(self.x) == Shard(group, self.x.ndim - 1, cut) and not isinstance(self.bias, Proxy)
            return _row_again if fits else None
        fits = not isinstance(self.x, Proxy) and (self.bias is None or sharding_of(self.bias) == weight.sharding)
        features = Shard(group, result.ndim - 1, cut)
        return partial(_column_again, features, result.shape) if fits and cut.spread else None

    def with_bias(self, y: Tensor, tag: str) -> Tensor:
        """It is added in place, to an output with all the features."""
        return y if self.bias is None else y.add_(autocast_to(full_tensor(self.bias, tag), autocast_dtype(y)))


def _column_again(features: Shard, sizes: torch.Size, func: Callable, tensors: list, args: list, _: dict) -> Tensor:
    weight, group = tensors[1], features.group
    y = products.column(args[0], args[1], args[2] if len(args) > 2 else None, group, weight.label)
    if weight.gathers_output:
        return redistribute(y, features, Replicate(group), f"the output of {weight.label}")
    return wrap_sized(y, features, sizes, weight.context, f"the output of {weight.label}")


def _row_again(func: Callable, tensors: list, args: list, _: dict) -> Tensor:
    if tensors[1].scatters_output:
        return Dense(Call(func, tuple(tensors), {}), tensors[0], tensors[1], (*tensors, None)[2], 0).run()
    y = products.row(args[0], args[1], tensors[1].sharding.group, f"the output of {tensors[1].label}")
    return y if len(tensors) == 2 else y.add_(autocast_to(tensors[2], autocast_dtype(y)))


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
