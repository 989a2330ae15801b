"""What the ranks know of each other's failures, shared through torch.distributed's store."""

import contextlib
import time
from typing import NoReturn

import torch.distributed as dist

RENDEZVOUS_SECONDS = 3.0

LIKELY_CAUSE = (
    "All ranks must run the same code on the model. The likely cause is code that runs on some ranks only (a forward "
    "pass, or reading or saving sharded weights, under `is_global_zero` or `rank_zero_only`), or data streams of "
    "unequal length. Run such code on every rank and guard only its output; give every rank the same number of batches."
)


class RankError(RuntimeError):
    """An exchange cannot complete: another rank has failed, or is doing something else."""


def described(header: bytes) -> str:
    return header.rsplit(b"#", 1)[0].decode(errors="replace").strip()


class Health:
    """Once `broken`, no exchange is tried again, since the ranks may be at different points of one."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self.store, self.rank, self.size = store, rank, size
        self.broken = False
        self.cause: str | None = None  # of the first failure, on any rank
        self._recoveries = 0

    def fail(self, message: str) -> NoReturn:
        """Raise here, and make the ranks that wait for this one raise too."""
        self.broken = True
        first = self.cause = self.cause or self._publish(message)
        self._abort()
        raise RankError(message if message in first else f"{message}\nThe first failure was on {first}")

    def out_of_step(self, mine: bytes, theirs: bytes) -> NoReturn:
        here, there = described(mine), described(theirs)
        if here == there:
            self.fail(f"The ranks ran different exchanges on their devices before '{here}'. {LIKELY_CAUSE}")
        self.fail(f"The ranks are out of step: rank {self.rank} is at '{here}', another at '{there}'. {LIKELY_CAUSE}")

    def aborted(self) -> bool:
        try:
            return self.store.check(["aborted"])
        except RuntimeError:  # the store lives in rank 0's process
            return True

    def recover(self, cause: str) -> bool:
        """After an exception: whether every rank is stopping too, outside any exchange, so that they can go on."""
        self.cause = self.cause or self._publish(cause)
        key, deadline = f"stopping/{self._recoveries}", time.monotonic() + RENDEZVOUS_SECONDS
        with contextlib.suppress(RuntimeError):
            arrived = 0 if self.broken else self.store.add(key, 1)
            while 0 < arrived < self.size and time.monotonic() < deadline and not self.aborted():
                time.sleep(0.02)
                arrived = self.store.add(key, 0)
            if arrived == self.size:
                self._recoveries, self.cause = self._recoveries + 1, None
                return True
        self.broken = True
        self._abort()
        self._linger()
        return False

    def _linger(self) -> None:
        """The store ends with rank 0's process, so that waits a little for the others to learn the cause."""
        deadline = time.monotonic() + RENDEZVOUS_SECONDS
        with contextlib.suppress(RuntimeError):
            left = self.store.add("left", 1)
            while self.rank == 0 and left < self.size and time.monotonic() < deadline:
                time.sleep(0.02)
                left = self.store.add("left", 0)

    def _publish(self, cause: str) -> str:
        """Record `cause` unless another rank was first. Returns the one that stands."""
        mine = f"rank {self.rank}: {cause}"
        try:
            return self.store.compare_set(f"cause/{self._recoveries}", "", mine).decode()
        except RuntimeError:
            return mine

    def _abort(self) -> None:
        with contextlib.suppress(RuntimeError):
            self.store.set("aborted", "1")
