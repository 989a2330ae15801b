"""Runs an `Aligned` call along the axis of its result that needs the least traffic, and moves its operands there."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from lightning_mp.comm.group import Group
from lightning_mp.tensor import cut as cuts
from lightning_mp.tensor import joint_sums
from lightning_mp.tensor.context_parallel.rebuilding import Build, without_saving
from lightning_mp.tensor.descriptions import Aligned, Composite, Lowerable, Lowered
from lightning_mp.tensor.local_call import LocalCall
from lightning_mp.tensor.placement import Copied, Shard
from lightning_mp.tensor.products import autocast_dtype, autocast_to
from lightning_mp.tensor.redistribute import redistribute
from lightning_mp.tensor.sequence import token_sharding
from lightning_mp.tensor.sharded import ShardedTensor, local_tensor, order_for_moving, to_local, wrap

LEAST_LENGTH = 2  # for each rank, since the strides of an axis with one element do not show its place in memory


def is_long(size: int, group: Group) -> bool:
    return size >= LEAST_LENGTH * group.size


def long_axis(shape: Sequence[int], axes: Sequence[int], group: Group) -> int | None:
    """Returns the one of `axes` along which to split a tensor, or None if all are too short.

    An outer axis of the sample is better than one that is somewhat longer, since its shards stay contiguous when the
    axes are flattened.
    """
    longest = max(axes, key=lambda axis: (shape[axis], axis > 0), default=None)
    if longest is None or not is_long(shape[longest], group):
        return None
    least = max(shape[longest] / 4, 8 * group.size)
    return next((axis for axis in axes if 0 < axis < longest and shape[axis] >= least), longest)


def evenly(group: Group, axis: int, size: int) -> Shard:
    return Shard(group, axis, cuts.even(int(size), group.size))


def resharded(x: ShardedTensor, target: Shard) -> ShardedTensor:
    return x if x.sharding == target else wrap(to_local(x, target, f"moving {x.label}"), target, label=x.label)


def whole(operand: Any, group: Group, tag: str, is_cast: bool, built: list[tuple[Tensor, Tensor, Build]]) -> Any:
    """Returns an operand that each rank uses in full. A sharded one is gathered, and noted in `built`.

    `is_cast` says that autocast would cast it, which is better done to the shard.
    """
    if not isinstance(operand, ShardedTensor):
        return None if operand is None else to_local(operand, Copied(group), tag, joint_sums.in_bucket)
    source, tag, order = operand.sharding, f"gathering {operand.label} for {tag}", order_for_moving(operand, tag)
    dtype = autocast_dtype(operand) if is_cast else None

    def gather(shard: Tensor) -> Tensor:
        return redistribute(autocast_to(shard, dtype), source, Copied(group), tag, order)

    built.append((value := gather(shard := local_tensor(operand)), shard, gather))
    return value


@dataclass(slots=True)
class Moved(Lowerable):
    aligned: Aligned
    output: Shard | None = None  # the result's placement, if a rule has chosen it; its axis counts from the end
    is_product: bool = False  # whether autocast casts its operands
    saves_operands: bool = True

    def lower(self) -> Lowered:
        aligned, first = self.aligned, self.aligned.operands[0]
        if self.output is None and isinstance(first, ShardedTensor):
            is_mixed = aligned.axes_of(0)[first.sharding.axis] is None
            # A call with one operand that mixes nothing may return a view, so it cannot move.
            if (aligned.across is not None) if is_mixed else len(aligned.operands) == 1:
                return Aligned.lower(aligned)
        if aligned.in_place:
            return Aligned.lower(aligned)
        output = self.output or min(self._candidates(), key=self._cost, default=None)
        sharded = [place for place, each in enumerate(aligned.operands) if isinstance(each, ShardedTensor)]
        found = output and sharded and aligned.local_call(output, sharded[0])
        if not found:
            return None
        local_call, repeats = found
        if repeats or not self.saves_operands or not any(isinstance(local_call.inputs[i], Copied) for i in sharded):
            return aligned.lower_to(local_call, repeats)
        return Composite(partial(self._run_with_gathers, local_call))

    def _run_with_gathers(self, local_call: LocalCall) -> Any:
        operands, tag, built = self.aligned.operands, local_call.tag, list[Any]()
        shards = [
            whole(each, placement.group, tag, self.is_product, built)
            if isinstance(placement, Copied)
            else to_local(each, placement, tag, joint_sums.in_bucket)  # type: ignore[arg-type]
            for each, placement in zip(operands, local_call.inputs)
        ]
        compute: Callable = local_call.function or (lambda *_: self.aligned.call.on(shards))
        local_call = replace(local_call, function=lambda *args: without_saving(partial(compute, *args), built))
        return local_call.apply(operands, shards, self.call.func, (), {})

    def _placements(self) -> list[tuple[ShardedTensor, Sequence[int | None]]]:
        operands = enumerate(self.aligned.operands)
        return [(each, self.aligned.axes_of(place)) for place, each in operands if isinstance(each, ShardedTensor)]

    def _sizes(self) -> dict[int, int]:
        """Returns the length of each axis of the result that lines up with an operand's."""
        sizes: dict[int, int] = {}
        for place, operand in enumerate(self.aligned.operands):
            for axis, size in zip(self.aligned.axes_of(place), operand.shape):
                if axis is not None:
                    sizes[axis] = max(sizes.get(axis, 0), size)
        return sizes

    def _candidates(self) -> list[Shard]:
        """Returns the operands' own placements, and then the long axes. The last axis, the features', comes last."""
        sizes, placements, found = self._sizes(), self._placements(), []
        for operand, axes in placements:
            group, axis, cut = operand.sharding
            if (target := axes[axis]) is not None and cut.spread and cut.size == sizes[target]:
                found += [Shard(group, target, cut)] * (cut.complete or self.aligned.axes is None)
            # Rows that a reshape has merged are split as the axes that they are likely to get back.
            if operand.reshaped_from and target is None and axes[0] is not None:
                rows = token_sharding(operand, group)
                found += [rows._replace(axis=axes[0])] if rows is not None and is_long(len(operand), group) else []
        group = placements[0][0].sharding.group
        others = sorted(sizes, key=lambda axis: (axis == -1, -sizes[axis]))
        return found + [evenly(group, axis, sizes[axis]) for axis in others if is_long(sizes[axis], group)]

    def _cost(self, output: Shard) -> float:
        """Returns about how many elements all ranks together send, now and to take a result on a new axis back."""
        ranks, placements = output.group.size, self._placements()
        is_new = all(axes[each.sharding.axis] != output.axis for each, axes in placements)
        cost = math.prod(self._sizes().values()) if is_new else 0.0
        for operand, axes in placements:
            if output.axis not in axes or operand.shape[axis := axes.index(output.axis)] == 1:
                cost += 2 * ranks * operand.numel()  # It is gathered in both passes.
            elif (axis, output.cut) != operand.sharding[1:]:
                cost += operand.numel() if axis != operand.sharding.axis else operand.numel() / 8
        return cost
