"""The record that says how a call runs on local shards: input placements, a local function and output placements."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_mp.tensor.containers import map_tensors, tensors_in
from lightning_mp.tensor.context import Context
from lightning_mp.tensor.geometry import keeping_order
from lightning_mp.tensor.placement import Copied, Replicate, Shard
from lightning_mp.tensor.sharded import Proxy, ShardedTensor, full_tensor, note_edit, to_local, wrap, wrap_sized

InputPlacement = Shard | Copied | Replicate


@dataclass(slots=True)
class Call:
    """A torch function and the arguments that the user gave it."""

    func: Callable
    args: tuple
    kwargs: dict

    def tensors(self) -> list[Tensor]:
        return tensors_in(self.args) + tensors_in(self.kwargs) if self.kwargs else tensors_in(self.args)

    def arguments_with(self, tensors: Sequence[Tensor]) -> tuple[tuple, dict]:
        """Returns `args` and `kwargs` with these tensors in place of their own."""
        if len(tensors) == 1 and self.args and isinstance(self.args[0], Tensor):
            return (tensors[0], *self.args[1:]), self.kwargs
        others = iter(tensors)
        return map_tensors(lambda _: next(others), (self.args, self.kwargs))

    def on(self, tensors: Sequence[Tensor]) -> Any:
        """Makes the same call on other tensors."""
        args, kwargs = self.arguments_with(tensors)
        return self.func(*args, **kwargs)


class Output:
    """The placement of a result, whose axis may count from the end. It remembers the result's full shape."""

    __slots__ = ("_local_shape", "_sharding", "_sizes", "may_vary", "placement")

    def __init__(self, placement: Shard, may_vary: bool = False) -> None:
        self.placement = self._sharding = placement
        self.may_vary = may_vary  # whether the shape may depend on an operand's values, as that of `x[mask]` does
        self._local_shape: torch.Size | None = None
        self._sizes: torch.Size | None = None

    def wrap(self, local: Tensor, context: Context, label: str) -> ShardedTensor:
        if self._sizes is None or (self.may_vary and local.shape != self._local_shape):
            group, axis, cut = self.placement
            result = wrap(local, Shard(group, axis % local.ndim, cut), label=label)
            self._local_shape, self._sharding, self._sizes = local.shape, result.sharding, result.sizes
            return result
        return wrap_sized(local, self._sharding, self._sizes, context, label)


@dataclass(slots=True)
class LocalCall:
    """Redistributes each operand to its placement in `inputs`, calls `function`, and wraps its results."""

    inputs: Sequence[InputPlacement]
    # It takes the local shards, and the operands that they came from. None stands for the user's own call.
    function: Callable[[list[Tensor], Sequence[Any]], Any] | None
    # One for all results, or a list with one for each. None if the function returns the finished result.
    output: Output | list[Output] | None
    lead: int = 0  # the index of the operand whose label the results get
    in_place: bool = False
    is_repeatable: bool = True  # whether `function` holds no tensor, and serves every call with the same signature
    restores_strides: bool = False  # whether the result needs `keeping_order`
    # Names the inputs' collectives. `{}` stands for the lead's label, since a cached record serves other layers too.
    tag: str = ""
    from_replicated: Callable | None = None  # the function of `joint_sums.py` that `to_local` is to use

    def operands_to_move(self, operands: Sequence[Tensor]) -> list[Tensor]:
        """Returns the operands that do not have their placement yet, or whose gradient must be reduced."""
        found = []
        for operand, placement in zip(operands, self.inputs):
            if isinstance(operand, Proxy):
                moves = not isinstance(operand, ShardedTensor) or operand.sharding != placement
            else:
                moves = isinstance(placement, Shard) or (isinstance(placement, Copied) and operand.requires_grad)
            if moves:
                found.append(operand)
        return found

    def run(self, call: Call, operands: Sequence[Any]) -> Any:
        tag = self.tag.format(operands[self.lead].label)
        shards = [
            full_tensor(operand, tag)
            if isinstance(placement, Replicate)
            else to_local(operand, placement, tag, self.from_replicated)
            for operand, placement in zip(operands, self.inputs)
        ]
        args, kwargs = call.arguments_with(shards) if self.function is None else ((), {})
        return self.apply(operands, shards, call.func, args, kwargs)

    def apply(self, operands: Sequence[Any], shards: list[Tensor], func: Callable, args: Sequence, kwargs: dict) -> Any:
        """Runs the call once its operands have their placements. `args` and `kwargs` hold the local `shards`."""
        result = func(*args, **kwargs) if self.function is None else self.function(shards, operands)
        output, lead = self.output, operands[self.lead]
        if result is lead.local:
            if self.in_place:
                note_edit(lead)
            return lead
        if output is None:
            return result
        if type(output) is Output and isinstance(result, Tensor):
            if self.restores_strides:
                sharded = [shard for shard, placement in zip(shards, self.inputs) if isinstance(placement, Shard)]
                result = keeping_order(result, sharded, output.placement.axis % result.ndim)
            return output.wrap(result, lead.context, lead.label)
        if isinstance(output, list):
            return tuple([each.wrap(local, lead.context, lead.label) for each, local in zip(output, result)])
        return map_tensors(lambda local: Output(output.placement).wrap(local, lead.context, lead.label), result)
