"""Windows and Apple silicon."""

import functools
import signal
import threading
from typing import Any

from lightning.pytorch.accelerators import MPSAccelerator
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from lightning.pytorch.utilities import rank_zero_warn


def signal_main_thread(number: int) -> None:
    """From another thread. Only a signal aimed at the main thread ends its wait, and Windows cannot aim one."""
    if hasattr(signal, "pthread_kill"):
        signal.pthread_kill(threading.main_thread().ident or 0, number)
    else:
        signal.raise_signal(number)


def prefer_cpu_to_mps(strategy_name: str) -> None:
    """With `accelerator="auto"` Lightning picks Apple's GPU, and then refuses any strategy of several processes."""
    original = _AcceleratorConnector.__init__

    @functools.wraps(original)
    def choose(self: Any, *args: Any, **kwargs: Any) -> None:
        strategy = kwargs.get("strategy")
        is_ours = strategy_name in (strategy, getattr(strategy, "strategy_name", None))
        if is_ours and kwargs.get("accelerator") == "auto" and MPSAccelerator.is_available():
            rank_zero_warn(
                "Several processes cannot share Apple's GPU, so lightning_mp runs on the CPU. Pass "
                "`accelerator='cpu'` to say so yourself."
            )
            kwargs["accelerator"] = "cpu"
        original(self, *args, **kwargs)

    _AcceleratorConnector.__init__ = choose  # type: ignore[method-assign]
