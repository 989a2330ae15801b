"""Whether the hosts have room for whole copies of sharded tensors, one for each of their ranks."""

import math
import socket
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from lightning_mp.comm.group import Group
from lightning_mp.tensor.sharded import ShardedTensor

_USABLE = 0.9  # the rest is for the tensor that is being put together, and for what the script does next


def container_limit() -> float:
    """In bytes."""
    limits = [math.inf]
    for path in map(Path, ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")):
        with suppress(OSError, ValueError):  # there is no such file, or it says "max"
            limits.append(int(path.read_text()))
    return min(limits)


class _Rank(NamedTuple):
    host: str
    needed: int  # in addition
    resident: int
    free: int  # on the host
    limit: float


def _growth(tensor: Any) -> int:
    """Of the host's memory, if it becomes whole there with its gradient."""
    if not isinstance(tensor, ShardedTensor):
        return 0
    local = tensor.local
    copies = 2 if local.is_leaf and local.grad is not None else 1
    return copies * (tensor.nbytes - (local.nbytes if local.is_cpu else 0))


def lack_of_room(tensors: Iterable[Any], world: Group) -> tuple[int, int] | None:
    """Collective. For a host that is too small, the bytes that it would need and those that it has."""
    resident, free = psutil.Process().memory_info().rss, psutil.virtual_memory().available
    mine = _Rank(socket.gethostname(), sum(map(_growth, tensors)), resident, free, container_limit())
    everyones = [_Rank(*each) for each in world.gather_objects(tuple(mine), "comparing the hosts' memory")]
    for host in dict.fromkeys(each.host for each in everyones):
        ranks = [each for each in everyones if each.host == host]
        needed, used = sum(each.needed for each in ranks), sum(each.resident for each in ranks)
        room = max(min(min(each.free, each.limit - used) for each in ranks), 0)
        if needed > _USABLE * room:
            return needed, int(room)
    return None
