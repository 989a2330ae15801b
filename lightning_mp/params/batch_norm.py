"""`sync_batchnorm=True` takes its statistics over the replicas, so that each sample counts once."""

import copy
from typing import Any

from torch import nn

from lightning_mp.comm.group import Group


class SyncBatchNorm(nn.SyncBatchNorm):
    """A SyncBatchNorm that does not store its process group, which can be neither copied nor pickled."""

    replicas: Group
    process_group = property(lambda self: self.replicas.process_group)  # type: ignore[assignment]

    def __deepcopy__(self, memo: dict) -> "SyncBatchNorm":
        clone = memo[id(self)] = object.__new__(SyncBatchNorm)
        clone.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return clone

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles the layer as torch's own class."""
        return object.__new__, (nn.SyncBatchNorm,), {k: v for k, v in self.__getstate__().items() if k != "replicas"}


def synchronise_over(replicas: Group, module: nn.Module) -> None:
    """Makes each SyncBatchNorm that has no process group take its statistics over `replicas`."""
    for layer in module.modules():
        if type(layer) is nn.SyncBatchNorm and layer.process_group is None:
            layer.__class__, vars(layer)["replicas"] = SyncBatchNorm, replicas
        elif isinstance(layer, nn.SyncBatchNorm) and layer.process_group is None:  # A user's plugin has made it.
            layer.process_group = replicas.process_group
