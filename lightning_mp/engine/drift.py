"""Keeps whole weights equal where compiled kernels, which each rank may have fused otherwise, round differently.

After an update the ranks of a replica take the first one's. That would also hide ranks that train on different losses,
so they compare measures of their gradients. Accelerators and `layerwise` need none of this: they average those.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from lightning_mp.comm.group import Group
from lightning_mp.engine.module_state import Newcomers, broadcast_common, broadcast_packed, is_plain

Measure = list[float]  # of the whole weights' gradients: their norm, and a few sums that tell their direction
_SUMS = 7
# One rounding may tip a ReLU or a router, so only a difference of many times the tolerance is refused at once.
_MANY, _MOST_OF_NORMS, _MOST_OF_SUMS = 100, 0.25, 0.05
_STRIKES, _FORGIVEN = 3, 1 / 8  # an update with a smaller one is a strike, and each without takes a little back


class Drift:
    def __init__(self, module: nn.Module, group: Group, newcomers: Newcomers) -> None:
        self._module, self._group, self._newcomers = module, group, newcomers
        self._measures: list[Measure] = []
        self._strikes = 0.0
        self._is_measured = self._has_differed = self._has_drawn_apart = False  # since the last update

    def after_backward(self) -> None:
        grads: list[Any] = [p.grad for p in self._newcomers.whole_and_trained().values() if is_plain(p.grad)]
        padding = torch.zeros(_SUMS, dtype=torch.float32, device="cpu")
        flat = torch.cat([*(grad.detach().reshape(-1) for grad in grads), padding])
        flat = torch.view_as_real(flat).view(-1) if flat.is_complex() else flat
        sums = flat[: len(flat) // _SUMS * _SUMS].view(-1, _SUMS).sum(0)
        self._measures.append([flat.norm().item(), *sums.tolist()])
        self._is_measured = True

    def after_update(self) -> None:
        if not self._is_measured:  # the engine does not see a bare `loss.backward()`
            self.after_backward()
        self._is_measured = False

    def take_measures(self) -> list[Measure]:
        """One for each backward pass since the last call."""
        measures, self._measures = self._measures, []
        return measures

    def compare(self, everyones: Sequence[list[Measure]], tolerance: float, have_drawn_apart: bool) -> None:
        """With all ranks' results of `take_measures`. Other random numbers would change the direction, not the norm."""
        self._has_drawn_apart |= have_drawn_apart
        for measures in zip(*filter(None, everyones)):
            norm = max(each[0] for each in measures)
            of_norms, *of_sums = (max(values) - min(values) for values in zip(*measures))
            if of_norms > min(_MANY * tolerance, _MOST_OF_NORMS) * norm:
                self._refuse()
            if self._has_drawn_apart and max(of_sums) > min(_MANY * tolerance, _MOST_OF_SUMS) * norm:
                self._refuse()
            self._has_differed |= of_norms > tolerance * norm or max(of_sums) > _MOST_OF_NORMS * norm

    def end_update(self) -> None:
        """Collective."""
        self._strikes = self._strikes + 1 if self._has_differed else max(self._strikes - _FORGIVEN, 0)
        self._has_differed = self._has_drawn_apart = False
        if self._strikes >= _STRIKES:
            self._refuse()
        self.undo()

    def undo(self) -> None:
        """Collective."""
        weights = self._newcomers.whole_and_trained()
        if self._group.all_equal(" ".join(weights), "listing the weights"):
            broadcast_packed(weights.values(), self._group, "sending the first rank's whole weights")
        else:
            broadcast_common(self._module, self._group)

    def _refuse(self) -> NoReturn:
        self._group.health.fail(
            "The ranks of one replica have different gradients, so they no longer train one model. Make every change "
            "to the weights, the loss or the random state on all ranks, not under `is_global_zero`.",
            is_placed=True,
        )
