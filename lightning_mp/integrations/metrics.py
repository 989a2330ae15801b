"""torchmetrics gathers over all processes, which would count each sample once for every rank of its replica."""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torchmetrics import Metric

from lightning_mp._compat.patches import Patches
from lightning_mp.comm.group import Group


@contextmanager
def counting_once(replicas: Group, holders: Iterable[Any], has_copies: bool) -> Iterator[None]:
    """All metrics gather over `replicas`.

    `has_copies` says that further ranks have the same samples. Then the metrics of `holders` that still have samples
    gather so afterwards too, until they are updated again.
    """
    holders = list(holders)
    for metric in _metrics_in(holders):
        if isinstance(vars(metric).get("sync"), _LateSync):  # of an earlier run
            del vars(metric)["sync"], vars(metric)["__getstate__"]
    try:
        with Patches() as patches:
            patches.wrap(Metric, "sync", functools.partial(_gathering_over, replicas))
            yield
    finally:
        for metric in _metrics_in(holders):
            if has_copies and metric.update_count and "sync" not in vars(metric):
                late = _LateSync(metric, replicas)
                vars(metric).update(sync=late, __getstate__=late.state_without_it)


def _metrics_in(holders: Iterable[Any]) -> Iterator[Metric]:
    for holder in holders:
        for value in [holder, *getattr(holder, "__dict__", {}).values()]:
            if isinstance(value, nn.Module):
                yield from (module for module in value.modules() if isinstance(module, Metric))


def _gathering_over(replicas: Group, original: Callable) -> Callable:
    @functools.wraps(original)
    def sync(
        self: Metric,
        dist_sync_fn: Callable | None = None,
        process_group: Any = None,
        should_sync: bool = True,
        distributed_available: Callable | None = None,
    ) -> None:
        if should_sync and process_group is None and self.process_group is None:
            replicas.meet(f"computing {type(self).__name__}")
            process_group, should_sync = replicas.process_group, replicas.size > 1
        original(self, dist_sync_fn, process_group, should_sync, distributed_available)

    return sync


class _LateSync:
    """One metric's `sync` after a run. A copy or a pickle of the metric gets the usual one."""

    def __init__(self, metric: Metric, replicas: Group) -> None:
        self._metric, self._replicas, self._updates = weakref.ref(metric), replicas, metric.update_count

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        metric: Any = self._metric()
        usual = type(metric).sync
        sync = _gathering_over(self._replicas, usual) if metric.update_count == self._updates else usual
        sync(metric, *args, **kwargs)

    def state_without_it(self) -> dict[str, Any]:
        metric: Any = self._metric()
        cls: Any = type(metric)
        state = cls.__getstate__(metric)
        return {name: value for name, value in state.items() if name not in ("sync", "__getstate__")}
