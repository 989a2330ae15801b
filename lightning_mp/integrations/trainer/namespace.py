"""`pytorch_lightning` is a second copy of Lightning, whose Trainer would reject the strategy without saying why."""

import functools
import sys
from typing import Any

_ADVICE = (
    "lightning_mp works with the `lightning` package, and this Trainer is from `pytorch_lightning`. Replace `import "
    "pytorch_lightning as pl` with `import lightning.pytorch as pl`, for the LightningModule and the callbacks too."
)


def explain_other_namespace() -> None:
    """Only if the program has imported it: the import takes long."""
    module = sys.modules.get("pytorch_lightning.trainer.connectors.accelerator_connector")
    connector: Any = getattr(module, "_AcceleratorConnector", None)
    if connector is None or hasattr(connector.__init__, "explains_namespace"):
        return
    original = connector.__init__

    @functools.wraps(original)
    def checked(self: Any, *args: Any, **kwargs: Any) -> None:
        strategy = kwargs.get("strategy")
        if "lightning_mp" in (strategy, getattr(strategy, "strategy_name", None)):
            raise TypeError(_ADVICE)
        original(self, *args, **kwargs)

    checked.explains_namespace = True  # type: ignore[attr-defined]
    connector.__init__ = checked
