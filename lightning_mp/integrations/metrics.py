"""torchmetrics gathers over all processes, which would count each sample once for every rank of its replica."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary
from torchmetrics import Metric

from lightning_mp.comm.group import Group

_running: list[Group] = []
_pending = WeakIdKeyDictionary()  # metrics that a finished run left with samples: its group, and their updates


@contextmanager
def counting_once(replicas: Group, holders: Iterable[Any]) -> Iterator[None]:
    """All metrics gather over `replicas`. Those of `holders` still do afterwards, until they are updated again."""
    _install()
    _running.append(replicas)
    try:
        yield
    finally:
        _running.pop()
        for holder in holders:
            for value in [holder, *getattr(holder, "__dict__", {}).values()]:
                for metric in value.modules() if isinstance(value, nn.Module) else ():
                    if isinstance(metric, Metric) and metric.update_count:
                        _pending[metric] = (replicas, metric.update_count)


@functools.cache
def _install() -> None:
    original = Metric.sync

    @functools.wraps(original)
    def sync(
        self: Metric,
        dist_sync_fn: Callable | None = None,
        process_group: Any = None,
        should_sync: bool = True,
        distributed_available: Callable | None = None,
    ) -> None:
        group, updates = (_running[-1], self.update_count) if _running else _pending.get(self, (None, None))
        if should_sync and updates == self.update_count and process_group is None and self.process_group is None:
            group.meet(f"computing {type(self).__name__}")
            process_group, should_sync = group.process_group, group.size > 1
        original(self, dist_sync_fn, process_group, should_sync, distributed_available)

    Metric.sync = sync  # type: ignore[method-assign]
