"""Ranks match their collectives by order, which threads that run side by side do not keep."""

import os
import threading

from lightning_mp._compat.autograd import in_backward_pass

SEVERAL_THREADS = (
    "Sharded layers were used from several threads, whose order may differ from rank to rank. Call the model "
    "in a plain loop, or from one further thread, and let that end before the next one starts."
)


class Callers:
    """Admits the thread that made the group, autograd's threads, and one more thread at a time."""

    def __init__(self) -> None:
        self._process, self._own = os.getpid(), (threading.get_ident(), threading.main_thread().ident)
        self._guest: threading.Thread | None = None
        self._admitting = threading.Lock()
        self.busy = threading.RLock()  # held during a collective

    def tag(self) -> str | None:
        """What a collective's tag gets added, so that ranks notice if they take turns differently. None refuses it."""
        if os.getpid() != self._process:
            raise RuntimeError(
                "Sharded layers were used in a forked process, such as a DataLoader's worker, which is none of the "
                "ranks. Run the model in the step, or give the worker a whole copy from before the Trainer call."
            )
        if threading.get_ident() in self._own or in_backward_pass():
            return ""
        with self._admitting:
            if self._guest is None or not self._guest.is_alive():
                self._guest = threading.current_thread()
            return " in another thread" if self._guest is threading.current_thread() else None
