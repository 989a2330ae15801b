"""Adds to torch.distributed's store what it lacks: safe use after a failure, a timeout, and fresh keys on restart."""

import glob
import os
import secrets
import socket
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist


class Store:
    """Lets ranks talk outside the order of their collectives. No method raises if the store has gone with rank 0.

    Once a call has failed, no other is made, since a late answer would be mistaken for that of the next request.
    """

    def __init__(self, store: dist.Store) -> None:
        self._store = store
        self._lock = threading.RLock()  # the watchdog uses the store too, and so may a signal handler
        self.error: str | None = None  # how the store was lost
        self.is_frozen = False  # whether it was lost because its process did not answer in time

    def set(self, key: str, value: str | bytes) -> None:
        self.call("set", key, value)

    def set_first(self, key: str, value: str) -> str | None:
        """Sets the key unless another rank has. Returns the value that stands, or None if the store is lost."""
        first = self.call("compare_set", key, "", value)
        return None if first is None else first.decode()

    def has(self, key: str) -> bool:
        return bool(self.call("check", [key]))

    def get(self, key: str) -> bytes | None:
        """Returns the key's value, or None if it has none. It does not wait for the key."""
        return self.call("get", key) if self.has(key) else None

    def add(self, key: str, amount: int) -> int:
        """Adds to a counter, and returns its new value."""
        return self.call("add", key, amount) or 0

    def count(self, key: str) -> int:
        return self.add(key, 0)

    def wait_until(self, condition: Callable[[], object], seconds: float, longest_pause: float = 0.5) -> bool:
        """Polls until the condition holds or the store is lost. Returns False if `seconds` have passed first.

        It polls less and less often, since one process serves all ranks.
        """
        start = time.monotonic()
        while not condition() and self.error is None:
            if (waited := time.monotonic() - start) > seconds:
                return False
            time.sleep(min(0.005 + waited / 10, longest_pause))
        return True

    def call(self, method: str, *args: object) -> Any:
        """Calls a method of torch's store. Returns None once the store is lost."""
        with self._lock:
            try:
                return getattr(self._store, method)(*args) if self.error is None else None
            except RuntimeError as error:
                self.is_frozen, self.error = is_timeout(error), str(error).partition("\n")[0]
                return None


def limit_waiting(store: dist.Store, timeout: timedelta) -> None:
    """Makes a call to `store` raise if its server, which is usually rank 0, does not answer within `timeout`.

    A TCPStore's own timeout covers only waiting for a key, and it does not expose its sockets. So they are looked up
    among the open files and given a receive timeout, which adds no cost to a call.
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
    """Returns a view of `store` under a prefix that no earlier attempt of the job has used. It is collective.

    Any fixed key may hold an earlier attempt's value, and the nodes' restart counts can differ. So each rank asks under
    a random name of its own, and rank 0 answers with the prefix until all ranks have it.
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
