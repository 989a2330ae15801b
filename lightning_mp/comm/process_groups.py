"""Creates torch.distributed's process groups for a mesh, with one call for each axis on any number of ranks."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

import torch.distributed as dist

from lightning_mp._compat.distributed import naming_new_groups
from lightning_mp.comm.network import nccl_interface

_MOST_FULLY_CONNECTED = 32  # ranks; in a larger gloo group, a rank connects only to those that it exchanges data with


@contextmanager
def _defaults(**variables: str | None) -> Iterator[None]:
    """Sets environment variables that torch reads when it creates a group, unless the user has set them."""
    added = {name: value for name, value in variables.items() if value is not None and name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def for_tensors(name: str, partition: Sequence[range], own: range, timeout: timedelta) -> dist.ProcessGroup:
    """Returns a group of the ranks `own`, one part of `partition`, on the default backend. All ranks must call it.

    `name` must be the same on all members, and no other group of the job may have had it.
    """
    # A GPU starts a high-priority stream's kernel first, so a collective overlaps the product that is queued after it.
    with _defaults(TORCH_NCCL_HIGH_PRIORITY="1"):
        if getattr(dist.group.WORLD, "bound_device_id", None) is None:
            return _among_members(name, own, timeout, None)
        with naming_new_groups(name):
            group = dist.split_group(split_ranks=list(map(list, partition)), timeout=timeout)
    assert group is not None
    return group


def for_hosts(name: str, own: range, timeout: timedelta) -> dist.ProcessGroup:
    """Returns a gloo group to use beside NCCL's, on the same network interface. The ranks `own` must call it."""
    backend = "fake" if dist.get_backend() == "fake" else "gloo"  # the peers of torch's fake group do not exist
    with _defaults(GLOO_SOCKET_IFNAME=nccl_interface()):
        return _among_members(name, own, timeout, backend)


def _among_members(name: str, own: range, timeout: timedelta, backend: str | None) -> dist.ProcessGroup:
    is_lazy = len(own) > _MOST_FULLY_CONNECTED
    with _defaults(TORCH_GLOO_LAZY_INIT="1" if is_lazy else None), naming_new_groups(name):
        return dist.new_group(list(own), timeout, backend, use_local_synchronization=True)
