"""The private parts of torchmetrics."""

from collections.abc import Callable
from typing import Any

from torchmetrics import Metric

from lightning_mp._compat.patches import Patches


def on_updates(patches: Patches, listener: Callable[[Metric, bool], None]) -> None:
    """Calls `listener(metric, is_reset)` whenever a metric is updated or reset."""
    set_attribute = Metric.__setattr__

    def watched(metric: Metric, name: str, value: Any) -> None:
        if name == "_update_count" and value in (0, vars(metric).get(name, 0) + 1):
            listener(metric, value == 0)
        set_attribute(metric, name, value)

    patches.set(Metric, "__setattr__", watched)
