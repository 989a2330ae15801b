"""Checks whether the hosts have enough memory for each of their ranks to hold the full tensors."""

import math
import socket
from collections.abc import Iterable, Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from lightning_mp.comm.group import Group
from lightning_mp.tensor.sharded import ShardedTensor

_USABLE = 0.9  # The rest is for the tensor that is being gathered, and for what the script does next.
_NO_LIMIT = 1 << 62


def container_limit(root: Path = Path("/")) -> float:
    """Returns the lowest memory limit, in bytes, of this process's cgroup and its ancestors. SLURM's `--mem` is one."""
    limits = [math.inf]
    with suppress(OSError):  # only Linux has cgroups
        for folder in _cgroups(root):
            with suppress(OSError, ValueError):  # in version 2, where "max" means no limit
                limits.append(int((folder / "memory.max").read_text()))
            with suppress(OSError, KeyError):  # in version 1, which includes the ancestors that a container hides
                statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                limits.append(int(statistics["hierarchical_memory_limit"]))
            with suppress(OSError, ValueError):  # sandboxes that imitate version 1 have only this file
                limits.append(int((folder / "memory.limit_in_bytes").read_text()))
    return min(limits)


def _cgroups(root: Path) -> Iterator[Path]:
    """Yields the folders of this process's memory cgroups, and of those ancestors that are mounted."""
    paths = {}  # by the type of their file system
    for line in (root / "proc/self/cgroup").read_text(errors="replace").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in (root / "proc/self/mountinfo").read_text(errors="replace").split("\n"):
        mount, _, source = line.partition(" - ")
        if own := paths.get(source.partition(" ")[0]):
            top, mount_point = mount.split(" ")[3:5]  # a container mounts its own cgroup as the top
            inside = own.relative_to(top) if own.is_relative_to(top) else Path()
            yield from (root / mount_point.lstrip("/") / each for each in (inside, *inside.parents))


def _growth(tensor: Any) -> int:
    """Returns how many more bytes of host memory the tensor and its gradient need when they are unsharded."""
    if not isinstance(tensor, ShardedTensor):
        return 0
    local = tensor.local
    copies = 2 if local.is_leaf and local.grad is not None else 1
    return copies * (tensor.nbytes - (local.nbytes if local.is_cpu else 0))


def lack_of_room(tensors: Iterable[Any], world: Group) -> tuple[int, int] | None:
    """Collective. Returns the bytes that the fullest host needs and those that it has, or None if all have room."""
    name = int.from_bytes(sha256(socket.gethostname().encode()).digest()[:7])
    mine = [name, sum(map(_growth, tensors)), psutil.Process().memory_info().rss, psutil.virtual_memory().available]
    table = torch.tensor([*mine, int(min(container_limit(), _NO_LIMIT))], device="cpu")
    if world.size > 1:
        table = world.all_gather(table, [len(table)] * world.size, "comparing the hosts' memory")
    names, growth, resident, free, limit = table.view(world.size, -1).numpy().T  # each has one entry for each rank
    _, host = np.unique(names, return_inverse=True)
    needed, used = np.bincount(host, growth)[host], np.bincount(host, resident)[host]  # the sums over a rank's host
    room = np.minimum(free, limit - used).clip(min=0)
    worst = np.argmax(needed - _USABLE * room)
    return (int(needed[worst]), int(room[worst])) if needed[worst] > _USABLE * room[worst] else None
