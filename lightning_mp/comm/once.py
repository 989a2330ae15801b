"""Does a piece of work once for the ranks that ask for it at the same time, be they all, some or one.

No rank knows whether the others will ask, so this cannot be a collective. The ranks meet in torch.distributed's store
and wait only briefly for each other. A rank that comes too late, or cannot reach the store, does the work again.
"""

import itertools
import time
from collections.abc import Callable
from hashlib import sha256
from typing import Any

import torch.distributed as dist

from lightning_mp._compat.distributed import default_store
from lightning_mp.comm.health import Health
from lightning_mp.comm.places import users_place
from lightning_mp.comm.process_mesh import current_health

PATIENCE_SECONDS = 3.0
_CLOSED = 1 << 32  # is added to a round's count of arrivals, so that later ranks go on to the next round
_lonely_places: set[str | None] = set()  # lines of the user's at which this rank has waited in vain


def once_among_callers(work: Callable[[], None], name: str) -> None:
    """Ranks that call it from the same line of the user's, with the same `name`, return once one has done `work`.

    That is rank 0 if it is among them. If `work` raises, the others raise an OSError with that cause.
    """
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return work()
    place = users_place()
    meeting = _Round(current_health(), f"once/{sha256(ascii((name, place)).encode()).hexdigest()}")
    patience = 0 if place in _lonely_places else PATIENCE_SECONDS
    deadline, rank = time.monotonic() + patience, dist.get_rank()
    if rank > 0:
        meeting.wait(lambda: meeting.has("worker"), deadline)
    if meeting.ask("compare_set", "worker", "", str(rank)) not in (None, b"%d" % rank):
        if (outcome := meeting.outcome(name)) is None:
            return work()
        if outcome != "done":
            raise OSError(outcome)
        return None
    outcome = "done"
    try:
        work()
    except BaseException as error:
        outcome = f"on rank {rank}, {type(error).__name__}: {error}"
        raise
    finally:
        if meeting.close(outcome, deadline):
            _lonely_places.discard(place)
        else:
            _lonely_places.add(place)


class _Round:
    """Making one joins the round that is open under `prefix`."""

    def __init__(self, health: Health, prefix: str) -> None:
        self._health, self._closed_rounds = health, f"{prefix}/closed"
        for number in itertools.count(health.ask("add", self._closed_rounds, 0) or 0):
            self._prefix = f"{prefix}/{number}"
            if self._add("arrived", 1) < _CLOSED:
                break

    def ask(self, method: str, key: str, *args: object) -> Any:
        return self._health.ask(method, f"{self._prefix}/{key}", *args)

    def has(self, key: str) -> bool:
        return bool(self._health.ask("check", [f"{self._prefix}/{key}"]))

    def _add(self, key: str, amount: int) -> int:
        return self.ask("add", key, amount) or 0

    def wait(self, is_over: Callable[[], bool], deadline: float) -> bool:
        """False if the deadline came first. It asks less and less often, since one process serves all ranks."""
        start = time.monotonic()
        while not is_over() and not self._health.store_lost:
            if (now := time.monotonic()) > deadline:
                return False
            time.sleep(min(0.005 + (now - start) / 10, 0.5))
        return True

    def outcome(self, name: str) -> str | None:
        """What the worker reports, or None if the store has gone."""
        timeout = default_store().timeout  # type: ignore[attr-defined]
        if not self.wait(lambda: self.has("outcome"), time.monotonic() + timeout.total_seconds()):
            raise TimeoutError(f"another rank did not finish {name} within `timeout`")
        found = self.ask("get", "outcome")
        self._add("left", 1)
        return found and found.decode()

    def close(self, outcome: str, deadline: float) -> int:
        """Report to the ranks that come before `deadline`. Returns how many did."""
        self.wait(lambda: self._add("arrived", 0) >= self._health.size, deadline)
        others = max(self._add("arrived", _CLOSED) - _CLOSED - 1, 0)
        self._health.ask("add", self._closed_rounds, 1)
        self.ask("set", "outcome", outcome.encode(errors="replace"))
        # The store may end with this process, so it stays until they have read that.
        self.wait(lambda: self._add("left", 0) >= others, time.monotonic() + PATIENCE_SECONDS)
        return others
