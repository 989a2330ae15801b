"""Two things that torch.distributed's store lacks: a timeout on its answers, and fresh keys after a restart."""

import glob
import os
import secrets
import socket
import struct
import time
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist


def limit_waiting(store: dist.Store, timeout: timedelta) -> None:
    """Make a call to `store` raise if its server, which is usually rank 0, does not answer within `timeout`.

    A TCPStore's own timeout covers only waiting for a key, and it does not show its sockets. So they are looked up
    among the open files. The kernel then keeps the time, which costs a call nothing.
    """
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if not isinstance(store, dist.TCPStore):
        return
    timeval = struct.pack("ll", *divmod(timeout // timedelta(microseconds=1), 1_000_000))
    for path in glob.glob("/dev/fd/*"):
        descriptor = int(os.path.basename(path))
        with suppress(OSError):  # no socket, or not connected
            blocking, connection = os.get_blocking(descriptor), socket.socket(fileno=descriptor)
            try:
                os.set_blocking(descriptor, blocking)  # Python changes it under `socket.setdefaulttimeout`
                if connection.family in (socket.AF_INET, socket.AF_INET6) and connection.getpeername()[1] == store.port:
                    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)
            finally:
                connection.detach()


def is_timeout(error: RuntimeError) -> bool:
    return any(words in str(error).lower() for words in ("timed out", "socket timeout"))


def without_old_keys(store: dist.Store, rank: int, size: int, timeout: timedelta) -> dist.Store:
    """Collective. A part of `store` that no earlier attempt of the job has written to.

    Any fixed key may hold an earlier attempt's value, and the nodes' restart counts can differ. So each rank asks under
    a random name of its own, and rank 0 answers with the prefix until all have it.
    """
    name = secrets.token_hex(8)
    if rank > 0:
        store.set(f"lightning_mp/question/{rank}", name)
        prefix = store.get(f"lightning_mp/answer/{name}").decode()
        store.add(f"{prefix}/arrived", 1)
        return dist.PrefixStore(prefix, store)
    deadline = time.monotonic() + timeout.total_seconds()
    while store.add(f"{name}/arrived", 0) < size - 1:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Not all of the {size} ranks started within {timeout}. See the other ranks' output.")
        questions = store.multi_get([f"lightning_mp/question/{r}" for r in range(1, size)])
        store.multi_set([f"lightning_mp/answer/{each.decode()}" for each in questions], [name] * len(questions))  # type: ignore[attr-defined]
        time.sleep(0.05)
    return dist.PrefixStore(name, store)
