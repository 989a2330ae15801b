"""What the ranks know of each other's failures, shared through torch.distributed's store."""

import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

import torch.distributed as dist

from lightning_mp.comm.places import users_place
from lightning_mp.comm.store import is_timeout

RENDEZVOUS_SECONDS = 3.0

LIKELY_CAUSE = (
    "All ranks must take the same training steps. The likely cause is data streams of unequal length, or code that "
    "uses sharded tensors on some ranks only inside `training_step`, a layer's or a gradient's hook, or another "
    "thread. Give every rank the same number of batches, and move such code to a hook such as `on_train_batch_end`."
)
WHY_RANKS_END = f"A kill often means that memory ran out. If it ended normally: {LIKELY_CAUSE}"


class RankError(RuntimeError):
    """A collective cannot complete: another rank has failed, or is doing something else."""


def described(header: bytes) -> str:
    return header.rsplit(b"#", 1)[0].decode(errors="replace").strip()


class Health:
    """Once `broken`, no collective is tried again, since the ranks may be at different points of one."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self._store = store
        self.rank, self.size = rank, size
        self.broken = False
        self.cause: str | None = None  # of the first failure, on any rank
        self.world_collectives = 0  # how many collectives all ranks have run together
        self.store_lost: str | None = None  # how it was lost
        self.store_frozen = False  # its process is there, but did not answer in time
        self._recoveries = 0
        self._asking = threading.RLock()  # the watchdog asks too, and so may a signal's handler

    def fail(self, message: str, is_placed: bool = False) -> NoReturn:
        """Raise here, and make the ranks that wait for this one raise too. It adds the place in the user's code."""
        if not is_placed and (place := users_place()):
            message = f"At {place}: {message}"
        first = self.cause = self.cause or self._publish(message)
        self.broken = True  # only now, since another thread that sees it reports the cause
        self.ask("set", "aborted", "1")
        raise RankError(message if message in first else f"{message}\nThe first failure was on {first}")

    def out_of_step(self, mine: bytes, theirs: bytes) -> NoReturn:
        here, there = described(mine), described(theirs)
        if here == there:
            self.fail(f"The ranks ran different collectives on their devices before '{here}'. {LIKELY_CAUSE}")
        self.fail(f"The ranks are out of step: rank {self.rank} is at '{here}', another at '{there}'. {LIKELY_CAUSE}")

    def aborted(self) -> bool:
        return self.ask("check", ["aborted"]) is not False

    def why_aborted(self, tag: str) -> str:
        if self.store_lost:
            return f"Stopping at '{tag}'. {self.store_lost}"
        return f"Stopping at '{tag}' because another rank failed."

    def lose_store(self, error: RuntimeError) -> None:
        """It is never asked again: a late answer would be taken for that of the next question."""
        self.store_frozen = is_timeout(error)
        if self.store_frozen:
            self.store_lost = (
                "Rank 0 (or the launcher, if that holds torch.distributed's store) did not answer within `timeout`. "
                "Its process is frozen, or its machine cannot be reached."
            )
        else:
            self.store_lost = f"Rank 0 ended or was killed ({str(error).splitlines()[0][:200]}). {WHY_RANKS_END}"

    def recover(self, cause: str) -> bool:
        """After an exception: whether every rank is stopping too, outside any collective, so that they can go on."""
        self.cause = self.cause or self._publish(cause)
        in_time = not self.broken and self._await_all(f"stopping/{self._recoveries}", self.aborted)
        # The first verdict stands. A rank that comes late also counts all ranks, but the others have given up on it.
        verdict = self.ask("compare_set", f"verdict/{self._recoveries}", "", "together" if in_time else "apart")
        if verdict == b"together":
            self._recoveries, self.cause = self._recoveries + 1, None
            return True
        self.broken = True
        self.ask("set", "aborted", "1")
        self._await_all("left", lambda: self.rank > 0)  # the others learn the cause from the store, which rank 0 holds
        return False

    def await_aborting(self) -> None:
        """Ranks abort NCCL together. One that is later sees a network error, for which torch would end its process."""
        self._await_all("aborting", lambda: False)

    def _await_all(self, key: str, give_up: Callable[[], bool]) -> bool:
        arrived, deadline = self.ask("add", key, 1), time.monotonic() + RENDEZVOUS_SECONDS
        while arrived is not None and arrived < self.size and time.monotonic() < deadline and not give_up():
            time.sleep(0.02)
            arrived = self.ask("add", key, 0)
        return arrived == self.size

    def _publish(self, cause: str) -> str:
        """Record `cause` unless another rank was first. Returns the one that stands."""
        mine = f"rank {self.rank}: {cause}"
        return (self.ask("compare_set", f"cause/{self._recoveries}", "", mine) or mine.encode()).decode()

    def ask(self, method: str, *args: object) -> Any:
        """Call the store. The answer is None once it has gone with rank 0's process."""
        with self._asking:
            try:
                return None if self.store_lost else getattr(self._store, method)(*args)
            except RuntimeError as error:
                self.lose_store(error)
                return None
