"""Tells all ranks about the first failure on any of them, through torch.distributed's store."""

from collections.abc import Callable
from typing import NoReturn

import torch.distributed as dist

from lightning_mp.comm.call_sites import users_call_site
from lightning_mp.comm.headers import describe
from lightning_mp.comm.store import Store

RENDEZVOUS_SECONDS = 3.0  # how long a rank that is stopping waits for the others

_LIKELY_CAUSE = (
    "All ranks must take the same training steps. The likely cause is data streams of unequal length, or code that "
    "uses sharded tensors on some ranks only inside `training_step`, a layer's or a gradient's hook, or another "
    "thread. Give every rank the same number of batches, and move such code to a hook such as `on_train_batch_end`."
)
_WHY_RANKS_END = f"A kill often means that memory ran out. If it ended normally: {_LIKELY_CAUSE}"


class RankError(RuntimeError):
    """A collective cannot complete, because another rank has failed or is doing something else."""


class Health:
    """The failure state that the groups of a job share.

    Once it is `broken`, no further collective is tried, since the ranks may be at different points of one.
    """

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self.store, self.rank, self.size = Store(store), rank, size
        self.broken = False
        self.cause: str | None = None  # the first failure, on any rank
        self.world_collectives = 0  # the number of collectives over all ranks so far
        self._recoveries = 0

    def fail(self, message: str, has_call_site: bool = False) -> NoReturn:
        """Raises a `RankError` here, and makes the ranks that wait for this one raise too.

        The message is prefixed with the call site in the user's code, unless `has_call_site` says that it names one.
        """
        if not has_call_site and (call_site := users_call_site()):
            message = f"At {call_site}: {message}"
        first = self.cause = self.cause or self._publish(message)
        self._abort()  # only now, since another thread that sees `broken` reports the cause
        raise RankError(message if message in first else f"{message}\nThe first failure was on {first}")

    def fail_on_mismatch(self, my_header: bytes, their_header: bytes) -> NoReturn:
        here, there = describe(my_header), describe(their_header)
        if here == there:  # only the checksums differ
            self.fail(f"The ranks ran different collectives on their devices before '{here}'. {_LIKELY_CAUSE}")
        self.fail(f"The ranks are out of step: rank {self.rank} is at '{here}', another at '{there}'. {_LIKELY_CAUSE}")

    def fail_on_abort(self, header: bytes) -> NoReturn:
        """Stops at the collective that `header` describes, because `aborted` has become true."""
        if self.store.error is None:
            self.fail(f"Stopping at '{describe(header)}' because another rank failed.")
        self.fail(f"Stopping at '{describe(header)}'. {self.why_store_is_lost()}")

    def fail_on_timeout(self, header: bytes, who: str = "Another rank") -> NoReturn:
        self.fail(f"{who} did not reach '{describe(header)}' within `timeout`. {_LIKELY_CAUSE}")

    def fail_on_exit(self, header: bytes, who: str = "Another rank", evidence: str = "") -> NoReturn:
        evidence = evidence and f" ({evidence[:200]})"
        self.fail(f"{who} ended or was killed before '{describe(header)}'{evidence}. {_WHY_RANKS_END}")

    def aborted(self) -> bool:
        """Returns whether any rank has failed, or the store has been lost."""
        return self.store.has("aborted") or self.store.error is not None

    def why_store_is_lost(self) -> str:
        if self.store.is_frozen:
            return (
                "Rank 0 (or the launcher, if that holds torch.distributed's store) did not answer within `timeout`. "
                "Its process is frozen, or its machine cannot be reached."
            )
        return f"Rank 0 ended or was killed ({str(self.store.error)[:200]}). {_WHY_RANKS_END}"

    def recover(self, cause: str) -> bool:
        """Returns whether the groups stay usable after an exception, because all ranks raised outside a collective."""
        self.cause = self.cause or self._publish(cause)
        in_time = not self.broken and self._await_all(f"stopping/{self._recoveries}", give_up=self.aborted)
        # The first verdict stands. A rank that comes late also counts all ranks, but the others have given up on it.
        if self.store.set_first(f"verdict/{self._recoveries}", "usable" if in_time else "broken") == "usable":
            self._recoveries, self.cause = self._recoveries + 1, None
            return True
        self._abort()
        self._await_all("left", give_up=lambda: self.rank > 0)  # the others read the cause from rank 0's store
        return False

    def await_aborting(self) -> None:
        """Waits until all ranks are about to abort NCCL, since torch would end a late one on its network error."""
        self._await_all("aborting", give_up=lambda: False)

    def _abort(self) -> None:
        self.broken = True
        self.store.set("aborted", "1")

    def _await_all(self, key: str, give_up: Callable[[], bool]) -> bool:
        """Counts this rank in under `key`, and returns whether all ranks have arrived there in time."""
        arrived = self.store.add(key, 1)

        def is_over() -> bool:
            nonlocal arrived
            if arrived < self.size:
                arrived = self.store.count(key)
            return arrived >= self.size or give_up()

        self.store.wait_until(is_over, RENDEZVOUS_SECONDS, longest_pause=0.02)
        return arrived == self.size

    def _publish(self, cause: str) -> str:
        """Records `cause` unless another rank was first, and returns the cause that stands."""
        mine = f"rank {self.rank}: {cause}"
        return self.store.set_first(f"cause/{self._recoveries}", mine) or mine
