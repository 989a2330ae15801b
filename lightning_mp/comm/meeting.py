"""Stops replicas that each run at their own pace between two batches, once one of them asks for it.

The replicas talk through the store, outside the order of the collectives, and none waits until one has asked. Each then
waits for the rest between two batches. But another replica may be inside a collective that needs this one's next batch.
So an attempt that takes too long is called off for all, and they keep working and try again.
"""

import time

from lightning_mp.comm.health import Health

LOOK_SECONDS = 0.05  # the least time between two polls of the store
PATIENCE_SECONDS = 0.5  # how long an attempt lasts, in addition to the time of two batches


class Meeting:
    """A barrier that takes place at most once. One rank of each replica attends, and any rank may `ask_for` it."""

    def __init__(self, health: Health, name: str, replicas: int, timeout: float) -> None:
        self._health, self._store, self._name = health, health.store, name
        self._replicas, self._longest_wait = replicas, timeout / 2
        self._wanted_key, self._staying_key = f"{name}/wanted", f"{name}/staying"
        self._overdue = time.monotonic() + timeout / 4
        self._is_wanted = False
        self._attempt = 0
        self._last_poll = float("-inf")

    def ask_for(self) -> None:
        self._store.set(self._wanted_key, "1")

    def is_wanted(self) -> bool:
        """Returns whether a rank has asked for it, or replicas that `stay` would otherwise reach their `timeout`."""
        if not self._is_wanted and (now := time.monotonic()) - self._last_poll >= LOOK_SECONDS:
            is_overdue = now > self._overdue and self._store.count(self._staying_key) > 0
            self._is_wanted, self._last_poll = is_overdue or self._store.has(self._wanted_key), now
        return self._is_wanted

    def stay(self) -> None:
        """Counts this replica in for every attempt. It has no work left, and waits where the others will arrive."""
        self._store.add(self._staying_key, 1)

    def attend(self, batch: int, batch_seconds: float) -> bool:
        """Waits for the other replicas, and returns whether all have come. All that came get the same answer."""
        store = self._store
        while store.get(verdict := f"{self._name}/{self._attempt}/verdict") == b"off":
            self._attempt += 1
        arrivals = f"{self._name}/{self._attempt}/arrived"
        # Attempts get rarer, since they are in vain while a replica waits for this one's last batch. They begin at
        # round batch numbers, so that replicas which communicate in every batch begin them at the same time.
        if batch % 2 ** max(self._attempt - 1, 0) and not store.count(arrivals):
            return False
        is_first = store.add(arrivals, 1) == 1
        patience = min(PATIENCE_SECONDS + 2 * batch_seconds, self._longest_wait) if is_first else self._longest_wait

        def is_decided() -> bool:
            if store.has(verdict) or self._health.aborted():
                return True
            are_all_here = store.count(arrivals) + store.count(self._staying_key) == self._replicas
            return are_all_here and store.set_first(verdict, "on") is not None

        if not store.wait_until(is_decided, patience, longest_pause=0.01):
            store.set_first(verdict, "off")
        return store.get(verdict) == b"on"
