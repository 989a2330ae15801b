"""Makes torchmetrics count each sample once. By default it gathers over all processes, and so counts copies."""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_mp._compat.dispatch import tree_leaves
from lightning_mp._compat.patches import Patches
from lightning_mp.comm.group import Group

RanksFor = Callable[[Metric, Iterable[Tensor], str], Group]  # It returns the ranks over which to gather the states.


@contextmanager
def counting_once(ranks_for: RanksFor, holders: Iterable[Any], afterwards: RanksFor | None) -> Iterator[None]:
    """Makes all metrics gather over the group `ranks_for(metric, states, tag)`.

    When the block ends, the metrics in `holders` that still have samples use `afterwards`, if that is given, until they
    are updated again.
    """
    holders = list(holders)
    for metric in _metrics_in(holders):
        if isinstance(vars(metric).get("sync"), _LateSync):  # An earlier run has left it there.
            del vars(metric)["sync"], vars(metric)["__getstate__"]
    try:
        with Patches() as patches:
            patches.wrap(Metric, "sync", functools.partial(_gathering_over, ranks_for))
            yield
    finally:
        for metric in _metrics_in(holders):
            if afterwards is not None and metric.update_count and "sync" not in vars(metric):
                late = _LateSync(metric, afterwards)
                vars(metric).update(sync=late, __getstate__=late.state_without_it)


def _metrics_in(holders: Iterable[Any]) -> Iterator[Metric]:
    for holder in holders:
        for value in [holder, *getattr(holder, "__dict__", {}).values()]:
            if isinstance(value, nn.Module):
                yield from (module for module in value.modules() if isinstance(module, Metric))


def _states_of(metric: Metric) -> Iterator[Tensor]:
    """Yields each state as one tensor, so that comparing a list of tensors takes only one collective."""
    for state in metric.metric_state.values():
        if tensors := [each for each in tree_leaves(state) if isinstance(each, Tensor)]:
            yield torch.cat([each.to(tensors[0].device).flatten() for each in tensors])


def _gathering_over(ranks_for: RanksFor, original: Callable) -> Callable:
    @functools.wraps(original)
    def sync(
        self: Metric,
        dist_sync_fn: Callable | None = None,
        process_group: Any = None,
        should_sync: bool = True,
        distributed_available: Callable | None = None,
    ) -> None:
        if should_sync and process_group is None and self.process_group is None:
            ranks = ranks_for(self, _states_of(self), tag := f"computing {type(self).__name__}")
            ranks.meet(tag)
            process_group, should_sync = ranks.process_group, ranks.size > 1
        original(self, dist_sync_fn, process_group, should_sync, distributed_available)

    return sync


class _LateSync:
    """One metric's `sync` after a run. A copy or a pickle of the metric gets the usual one."""

    def __init__(self, metric: Metric, ranks_for: RanksFor) -> None:
        self._metric, self._ranks_for, self._updates = weakref.ref(metric), ranks_for, metric.update_count

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        metric: Any = self._metric()
        usual = type(metric).sync
        sync = _gathering_over(self._ranks_for, usual) if metric.update_count == self._updates else usual
        sync(metric, *args, **kwargs)

    def state_without_it(self) -> dict[str, Any]:
        metric: Any = self._metric()
        cls: Any = type(metric)
        state = cls.__getstate__(metric)
        return {name: value for name, value in state.items() if name not in ("sync", "__getstate__")}
