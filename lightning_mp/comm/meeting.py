"""Brings replicas that each go at their own pace to a halt together, once one of them asks for it.

They talk through the store, outside the order of the collectives, and nobody waits until one has asked. Then each
waits between two batches for the rest. But another replica may be inside a collective that needs this one's next
batch. So an attempt that takes too long is called off for all, and they work on and try again.
"""

import time
from typing import Any

from lightning_mp.comm.health import Health

LOOK_SECONDS = 0.05  # between two looks at the store
PATIENCE_SECONDS = 0.5  # of an attempt, on top of the time of two batches


class Meeting:
    """It takes place once at most. One rank of each replica attends, and any rank may `ask_for` it."""

    def __init__(self, health: Health, name: str, replicas: int, timeout: float) -> None:
        self._health, self._name, self._replicas, self._longest_wait = health, name, replicas, timeout / 2
        self._overdue = time.monotonic() + timeout / 4
        self._is_wanted = False
        self._attempt = 0
        self._last_look = float("-inf")

    def ask_for(self) -> None:
        self._ask("set", "wanted", "1")

    def is_wanted(self) -> bool:
        """It also is when replicas that `stay` would otherwise wait until their `timeout`."""
        if not self._is_wanted and (now := time.monotonic()) - self._last_look >= LOOK_SECONDS:
            self._is_wanted = self._count("wanted") > 0 or (now > self._overdue and self._count("staying") > 0)
            self._last_look = now
        return self._is_wanted

    def stay(self) -> None:
        """Count this replica in for every attempt: it has no work left, and waits where the others will come."""
        self._ask("add", "staying", 1)

    def attend(self, batch: int, batch_seconds: float) -> bool:
        """Whether all replicas are here. All that came get the same answer."""
        while self._verdict() == b"off":
            self._attempt += 1
        arrivals = f"{self._attempt}/arrived"
        # Attempts get rarer, since they are in vain while a replica waits for this one's last batch. They begin at
        # round batch numbers, so that replicas which exchange something in every batch begin them together.
        if batch % 2 ** max(self._attempt - 1, 0) and not self._count(arrivals):
            return False
        is_first = self._ask("add", arrivals, 1) == 1
        patience = PATIENCE_SECONDS + 2 * batch_seconds if is_first else self._longest_wait
        deadline = time.monotonic() + min(patience, self._longest_wait)
        while not (verdict := self._verdict()) and not self._health.aborted():
            if self._count(arrivals) + self._count("staying") == self._replicas:
                return self._decide("on")
            if time.monotonic() > deadline:
                return self._decide("off")
            time.sleep(0.01)
        return verdict == b"on"

    def _decide(self, verdict: str) -> bool:
        """The first verdict on an attempt stands."""
        return self._ask("compare_set", f"{self._attempt}/verdict", "", verdict) == b"on"

    def _verdict(self) -> bytes | None:
        key = f"{self._attempt}/verdict"
        return self._ask("get", key) if self._health.ask("check", [f"{self._name}/{key}"]) else None

    def _count(self, key: str) -> int:
        return self._ask("add", key, 0) or 0

    def _ask(self, method: str, key: str, *args: object) -> Any:
        return self._health.ask(method, f"{self._name}/{key}", *args)
