"""Keeps whole weights equal where compiled kernels, which each rank may have fused otherwise, round differently.

After an update the ranks of a replica take the first one's. That would also hide ranks that train on different losses,
so their gradients are compared. Accelerators and `layerwise` need none of this: they average those gradients.
"""

import zlib
from collections.abc import Sequence

import torch
from torch import nn

from lightning_mp.comm.group import Group
from lightning_mp.engine.module_state import Newcomers, broadcast_common, broadcast_packed, is_plain

_AT_ONCE = 100  # times the tolerance. A smaller difference may be one rounding that has tipped a ReLU or a router.


class Drift:
    def __init__(self, module: nn.Module, group: Group, newcomers: Newcomers) -> None:
        self._module, self._group, self._newcomers = module, group, newcomers
        self._norm: float | None = None
        self._has_differed = False  # at the last comparison

    def after_backward(self) -> None:
        grads = [p.grad for p in self._newcomers.whole_and_trained().values() if is_plain(p.grad)]
        self._norm = torch.nn.utils.get_total_norm(grads).item()  # type: ignore[arg-type]

    @property
    def has_norm(self) -> bool:
        return self._norm is not None

    def take_norm(self) -> float | None:
        """Of the whole weights' gradients, if there has been a backward pass since the last call."""
        norm, self._norm = self._norm, None
        return norm

    def compare(self, norms: Sequence[float | None], tolerance: float) -> None:
        """With all ranks' results of `take_norm`."""
        known = [norm for norm in norms if norm is not None]
        if len(known) < 2:
            return
        spread, allowed = max(known) - min(known), tolerance * max(known)
        if spread > (allowed if self._has_differed else _AT_ONCE * allowed):
            self._group.health.fail(
                f"The ranks of one replica have different gradients (their norms are {known}), so they no longer train "
                "one model. Make every change to the weights, the loss or the random state on all ranks, not under "
                "`is_global_zero`.",
                is_placed=True,
            )
        self._has_differed = spread > allowed

    def undo(self) -> None:
        """Collective."""
        weights = self._newcomers.whole_and_trained()
        if len(set(self._group.gather_objects(zlib.crc32(" ".join(weights).encode()), "listing the weights"))) == 1:
            broadcast_packed(weights.values(), self._group, "sending the first rank's whole weights")
        else:
            broadcast_common(self._module, self._group)
