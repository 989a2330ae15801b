"""Does a piece of work once for the ranks that ask for it at the same time, be they all, some or one.

No rank knows whether the others will ask, so this cannot be a collective. The ranks meet in torch.distributed's store.
Each one's n-th call from a line since the last collective of all ranks belongs with the others' n-th, however late.
"""

import time
from collections import Counter
from collections.abc import Callable
from hashlib import sha256
from typing import Any

import torch.distributed as dist

from lightning_mp._compat.distributed import default_store
from lightning_mp.comm.health import Health
from lightning_mp.comm.places import users_place
from lightning_mp.comm.process_mesh import current_health

PATIENCE_SECONDS = 3.0
_calls = Counter[str]()
_lonely_places: set[str | None] = set()  # lines of the user's at which this rank has waited in vain


def once_among_callers(work: Callable[[], None], is_there: Callable[[], bool], name: str) -> None:
    """Ranks that call it from the same line of the user's, with the same `name`, return once one has done `work`.

    That is rank 0 if it is among them. If `work` raises, the others raise an OSError with that cause. `is_there()` says
    whether the result exists: a rank that cannot see it does the work again.
    """
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return work()
    place, rank, health = users_place(), dist.get_rank(), current_health()
    _calls[key := sha256(ascii((name, place, health.world_collectives)).encode()).hexdigest()] += 1
    meeting = _Round(health, f"once/{key}/{_calls[key]}")
    deadline = time.monotonic() + (0 if place in _lonely_places else PATIENCE_SECONDS)
    if rank > 0:
        meeting.wait(lambda: meeting.has("worker"), deadline)
    if meeting.ask("compare_set", "worker", "", str(rank)) not in (None, b"%d" % rank):
        if (outcome := meeting.outcome(name)) not in (None, "done"):
            raise OSError(outcome)
        return work() if rank == 0 or outcome is None or not is_there() else None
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
    """Making one joins the round under `prefix`."""

    def __init__(self, health: Health, prefix: str) -> None:
        self._health, self._prefix = health, prefix
        self._add("arrived", 1)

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
        """Report to the others. Returns how many have come before `deadline`."""
        self.ask("set", "outcome", outcome.encode(errors="replace"))
        # The store may end with this process, so it stays until they have read that.
        self.wait(lambda: self._add("arrived", 0) >= self._health.size, deadline)
        others = max(self._add("arrived", 0) - 1, 0)
        self.wait(lambda: self._add("left", 0) >= others, time.monotonic() + PATIENCE_SECONDS)
        return others
