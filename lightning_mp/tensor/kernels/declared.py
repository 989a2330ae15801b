"""The rule of a kernel with a signature: cut all its operands along one independent axis, and call it on the shards."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from lightning_mp._compat.autograd import direct
from lightning_mp.tensor import cut as cuts
from lightning_mp.tensor import joint_sums
from lightning_mp.tensor.containers import map_tensors, tensors_in
from lightning_mp.tensor.cut import Cut
from lightning_mp.tensor.descriptions import Aligned, Call
from lightning_mp.tensor.fallback import name_of
from lightning_mp.tensor.kernels.signature import Axes
from lightning_mp.tensor.kernels.verification import Trial, Verdict, verdict_on
from lightning_mp.tensor.local_call import InputPlacement
from lightning_mp.tensor.placement import Copied, Replicate, Shard
from lightning_mp.tensor.rules.attention import own_stream
from lightning_mp.tensor.sharded import ShardedTensor, full_tensor, is_split, sharding_of, to_local, wrap


@dataclass(slots=True)
class Declared:
    """Describes a call of a kernel. Its operands are `call.tensors()`, and `call.func` takes ordinary tensors too."""

    call: Call
    axes: Axes
    is_users: bool = True  # A false declaration of the user's is an error. One of this package's is just not used.
    has_own_dropout: bool = False  # whether shards may draw from different streams, as the heads of attention may

    def aligned(self, place: int) -> Aligned:
        """Describes one result for the planner. It does not depend on an operand that has more heads than itself."""
        names, split = self.axes.results[place], self.axes.split
        sizes = dict(zip(names, self.axes.shapes[place]))
        operands, axes = [], []
        for operand, own in zip(self.call.tensors(), self.axes.operands):
            if all(size <= sizes[name] for name, size in zip(own, operand.shape) if name in split):
                operands.append(operand)
                axes.append([names.index(name) - len(names) if name in split else None for name in own])
        return Aligned(self.call, operands, axes)

    def on_meta(self, operands: Sequence[Tensor], shapes: Sequence[Sequence[int]] | None = None) -> Any:
        """Returns results of the right shapes without calling the kernel, which would need values."""
        results = direct(_Blanks)(shapes or self.axes.shapes, *operands)
        return results[0] if len(results) == 1 else results

    def run(self) -> Any:
        operands = self.call.tensors()
        for lead, names in zip(operands, self.axes.operands):
            if isinstance(lead, ShardedTensor) and lead.sharding.cut.complete and lead.sharding.cut.spread:
                name = names[lead.sharding.axis]
                cut = lead.sharding.cut
                if name in self.axes.split and (result := self._run_along(name, cut, lead)) is not NotImplemented:
                    return result
        for lead, names in zip(operands, self.axes.operands):  # A split sample moves to an axis that may be split.
            if isinstance(lead, ShardedTensor) and is_split(lead):
                group = lead.sharding.group
                size, name = max(
                    ((n, name) for n, name in zip(lead.shape, names) if name in self.axes.split), default=(0, "")
                )
                if size >= group.size and name != names[lead.sharding.axis]:
                    return self._run_along(name, cuts.even(size, group.size), lead)
        return NotImplemented

    def _run_along(self, name: str, cut: Cut, lead: ShardedTensor) -> Any:
        group, operands, tag = lead.sharding.group, self.call.tensors(), f"an operand of {name_of(self.call.func)}"
        outputs, inputs, repeats = list[Shard | Replicate](), list[InputPlacement](), {}
        for names, shape in zip(self.axes.results, self.axes.shapes):
            scaled = _scaled(cut, shape[axis := names.index(name)])
            outputs.append(Replicate(group) if scaled is None else Shard(group, axis, scaled))
        # Keys with too few heads may be rotated along with the queries. They stay replicated, if the check agrees.
        replicated = [place for place, each in enumerate(outputs) if isinstance(each, Replicate)]
        if len(replicated) == len(outputs):
            return NotImplemented
        for index, (operand, names) in enumerate(zip(operands, self.axes.operands)):
            if index in replicated:
                inputs.append(Replicate(group))
                continue
            if name not in names or (size := operand.shape[axis := names.index(name)]) == 1:
                inputs.append(Copied(group))
                continue
            if (scaled := _scaled(cut, size)) is None:  # Several ranks need one key head, so it is repeated.
                if not size or cut.size % size:
                    return NotImplemented
                repeats[index] = cut.size // size, axis
            inputs.append(Shard(group, axis, scaled or cut))
        operands = [
            full_tensor(each, tag).repeat_interleave(*repeats[index]) if index in repeats else each
            for index, each in enumerate(operands)
        ]
        verdict = verdict_on(
            Trial(self.call, operands, inputs, outputs), lead.context, self.is_users and not replicated
        )
        if verdict is Verdict.GATHER or (verdict is Verdict.DRAWS and not self.has_own_dropout):
            return NotImplemented
        shards = [_shard_of(each, placement, tag) for each, placement in zip(operands, inputs)]
        if lead.is_meta:
            pairs = zip(outputs, self.axes.shapes)
            result = self.on_meta(shards, [o.shape_of(s, group.rank) if isinstance(o, Shard) else s for o, s in pairs])
        else:
            with own_stream(lead.device, group.rank) if verdict is Verdict.DRAWS else nullcontext():
                result = self.call.on(shards)
        edited = {id(each.local): each for each in operands if isinstance(each, ShardedTensor)}
        placements = dict(zip(map(id, tensors_in(result)), outputs))

        def finished(local: Tensor) -> Tensor:
            placement = placements[id(local)]
            if id(local) in edited or isinstance(placement, Replicate):
                return edited.get(id(local), local)
            return wrap(local, placement, label=lead.label)

        return map_tensors(finished, result)


def _scaled(cut: Cut, size: int) -> Cut | None:
    """Returns the cut for an axis that has a multiple or a fraction of the indices, or None if there is none."""
    if size and size % cut.size == 0:
        return cuts.widened(cut, size // cut.size)
    return cuts.coarsened(cut, cut.size // size) if size and cut.size % size == 0 else None


def _shard_of(operand: Tensor, placement: InputPlacement, tag: str) -> Tensor:
    """Returns the local tensor. One that is taken from a full tensor is copied, since kernels may ignore strides."""
    if isinstance(placement, Replicate):
        return full_tensor(operand, tag)
    shard = to_local(operand, placement, tag, joint_sums.in_bucket)
    return shard if isinstance(placement, Copied) or sharding_of(operand) == placement else shard.contiguous()


class _Blanks(Function):
    """Stands for a kernel on the meta device. Like most kernels, it saves its operands."""

    @staticmethod
    def forward(ctx: Any, shapes: Sequence[Sequence[int]], *operands: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*operands)
        dtype = next((each for each in operands if each.is_floating_point()), operands[0]).dtype
        return tuple(torch.empty(tuple(shape), dtype=dtype, device="meta") for shape in shapes)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(torch.empty_like(each) if each.requires_grad else None for each in ctx.saved_tensors)
