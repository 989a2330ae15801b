"""Runs a Trainer as the first of many ranks, whose peers are torch's fake process group."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # noqa: F401  (it registers the backend)

from lightning_mp.comm.transports.gloo import Gloo


def join(ranks: int) -> None:
    """Make this process rank 0 of the default group. Lightning then starts no processes."""
    os.environ.update(LOCAL_RANK="0", NODE_RANK="0", WORLD_SIZE=str(ranks))
    dist.init_process_group("fake", rank=0, world_size=ranks, store=dist.HashStore())


@contextmanager
def echoing() -> Iterator[None]:
    """The fake group moves no data, but the hosts' messages expect answers. So the peers say what this rank says."""
    with patch.multiple(
        Gloo,
        gather_bytes=lambda _, __, mine, counts: bytes(mine) * len(counts),
        _visit_store=lambda *_: None,
        _is_small=lambda *_: False,
    ):
        yield
