"""Saves a shard for the backward pass, in place of a larger tensor that was made from it by a collective.

That collective is repeated by a node behind the call's results, and not when autograd asks for the tensor. Kernels
may save a copy for one rank's shapes and the tensor itself for another's, and all ranks must still take part.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from lightning_mp._compat.autograd import direct
from lightning_mp._compat.dispatch import in_fake_mode
from lightning_mp.tensor.containers import map_tensors, tensors_in
from lightning_mp.tensor.redistribute import editable
from lightning_mp.tensor.saving import NotSaving

Build = Callable[[Tensor], Tensor]


@dataclass
class _Slot:
    """Only what autograd has saved holds it, so the rebuilt value goes with that."""

    value: Tensor | None = None

    def read(self) -> Tensor:
        if self.value is None:
            raise RuntimeError("With context_parallel=True, this saved tensor exists only during the backward pass.")
        return self.value


def without_saving(function: Callable[[], Any], built: list[tuple[Tensor, Tensor, Build]]) -> Any:
    """Returns `function()`. Each of `built` is a tensor that it uses, a shard, and how to build one from the other."""
    if not built or in_fake_mode():  # A compiler decides by itself what to save.
        return function()
    with NotSaving() as not_saving:
        slots = [_Slot() for _ in built]
        for slot, (value, _, _) in zip(slots, built):
            not_saving.add(value, slot.read)
        result, is_active = function(), not_saving.is_active
    results = [each for each in tensors_in(result) if each.requires_grad]
    if not is_active or not results:
        return result
    recipes = [(weakref.ref(slot), build) for slot, (_, _, build) in zip(slots, built)]
    behind = iter(direct(_Rebuild)(recipes, [shard.detach() for _, shard, _ in built], *results))
    return map_tensors(lambda each: editable(next(behind)) if each.requires_grad else each, result)


class _Rebuild(Function):
    """Forward: nothing. Backward: fills the slots."""

    @staticmethod
    def forward(ctx: Any, recipes: list[tuple[weakref.ref, Build]], shards: list[Tensor], *results: Tensor) -> Any:
        ctx.recipes = recipes
        ctx.save_for_backward(*shards)
        ctx.set_materialize_grads(False)
        return tuple(each.detach() for each in results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        with torch.no_grad():
            for (slot, build), shard in zip(ctx.recipes, ctx.saved_tensors):
                (slot() or _Slot()).value = build(shard)
        return None, None, *grads
