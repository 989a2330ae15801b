"""Each rank updates its own shards, so all ranks of a replica must use the same learning rate, momentum and so on."""

import zlib
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from lightning_mp._compat.dynamo import breaks_the_graph
from lightning_mp._compat.patches import Patches

_COMPARED = ("lr", "weight_decay", "momentum", "betas", "eps")


class Hyperparameters:
    """Makes checksums of the hyperparameters for the ranks to compare.

    They may differ between updates, but not in one.
    """

    def __init__(self, patches: Patches, optimizers: Callable[[], Sequence[Any]]) -> None:
        self._optimizers, self._used = optimizers, 0
        patches.on_undo(register_optimizer_step_post_hook(self._note_update).remove)

    def present(self) -> int:
        return sum(map(_checksum, self._optimizers()))

    def take_used(self) -> int:
        """Returns a checksum of the hyperparameters that the updates since the last call have used."""
        used, self._used = self._used, 0
        return used

    @breaks_the_graph
    def _note_update(self, optimizer: Any, *_: Any) -> None:
        # This also finds an optimizer inside a wrapper.
        if any(optimizer.param_groups is each.param_groups for each in self._optimizers()):
            self._used += _checksum(optimizer)


def _checksum(optimizer: Any) -> int:
    """Returns a checksum that does not depend on the order of the parameter groups."""
    groups = ([_readable(group.get(name)) for name in _COMPARED] for group in optimizer.param_groups)
    return sum(zlib.crc32(repr(values).encode()) for values in groups)


def _readable(value: Any) -> Any:
    """Converts a value to floats. A tensor on a device is left out, since reading it would block the host."""
    if isinstance(value, (tuple, list)):
        return list(map(_readable, value))
    if isinstance(value, Tensor):
        return value.item() if value.is_cpu and value.numel() == 1 else None
    return float(value) if isinstance(value, Real) else None
