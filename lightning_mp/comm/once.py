"""Does a piece of work once for the ranks that ask for it at the same time, whether all of them ask or only some.

No rank knows whether the others will ask, so this cannot be a collective. The ranks meet in torch.distributed's store.
A rank's n-th call from a call site, counted since the last collective of all ranks, is matched with the others' n-th.
"""

import time
from collections import Counter
from collections.abc import Callable
from hashlib import sha256

import torch.distributed as dist

from lightning_mp._compat.distributed import default_store
from lightning_mp.comm.call_sites import users_call_site
from lightning_mp.comm.process_mesh import current_health
from lightning_mp.comm.store import Store

PATIENCE_SECONDS = 3.0  # how long a rank waits to see whether others call too
_calls = Counter[str]()
_waited_in_vain: set[str | None] = set()  # call sites where no other rank came, so this one does not wait again


def once_among_callers(work: Callable[[], None], is_there: Callable[[], bool], name: str) -> None:
    """Lets one of the ranks that call it from the same line, with the same `name`, do `work` while the others wait.

    The worker is rank 0 if that is among them. If `work` raises, the others raise an OSError that names the cause.
    `is_there()` says whether the result exists: a rank that cannot see it does the work again.
    """
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return work()
    call_site, rank, health = users_call_site(), dist.get_rank(), current_health()
    _calls[call := sha256(ascii((name, call_site, health.world_collectives)).encode()).hexdigest()] += 1
    store, prefix = health.store, f"once/{call}/{_calls[call]}"
    store.add(f"{prefix}/arrived", 1)
    deadline = time.monotonic() + (0 if call_site in _waited_in_vain else PATIENCE_SECONDS)
    if rank > 0:
        store.wait_until(lambda: store.has(f"{prefix}/worker"), deadline - time.monotonic())
    if store.set_first(f"{prefix}/worker", str(rank)) not in (None, str(rank)):
        has_succeeded = _await_worker(store, prefix, name)
        return None if has_succeeded and rank > 0 and is_there() else work()
    outcome = "done"
    try:
        work()
    except BaseException as error:
        outcome = f"on rank {rank}, {type(error).__name__}: {error}"
        raise
    finally:
        store.set(f"{prefix}/outcome", outcome.encode(errors="replace"))
        if _await_readers(store, prefix, health.size, deadline):
            _waited_in_vain.discard(call_site)
        else:
            _waited_in_vain.add(call_site)


def _await_worker(store: Store, prefix: str, name: str) -> bool:
    """Returns True once the worker has succeeded, or False if the store is lost. It raises if the worker has failed."""
    timeout = default_store().timeout.total_seconds()  # type: ignore[attr-defined]
    if not store.wait_until(lambda: store.has(f"{prefix}/outcome"), timeout):
        raise TimeoutError(f"another rank did not finish {name} within `timeout`")
    outcome = store.get(f"{prefix}/outcome")
    store.add(f"{prefix}/left", 1)
    if outcome is not None and outcome != b"done":
        raise OSError(outcome.decode())
    return outcome is not None


def _await_readers(store: Store, prefix: str, ranks: int, deadline: float) -> int:
    """Waits until the other callers have read the outcome, since the store may end with this process.

    Returns how many others have called before `deadline`.
    """
    store.wait_until(lambda: store.count(f"{prefix}/arrived") >= ranks, deadline - time.monotonic())
    others = max(store.count(f"{prefix}/arrived") - 1, 0)
    store.wait_until(lambda: store.count(f"{prefix}/left") >= others, PATIENCE_SECONDS)
    return others
