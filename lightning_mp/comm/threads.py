"""Limits which threads may run collectives, since ranks match collectives by an order that threads do not keep."""

import os
import threading

from lightning_mp._compat.autograd import in_backward_pass

SEVERAL_THREADS = (
    "Sharded layers were used from several threads, whose order may differ from rank to rank. Call the model "
    "in a plain loop, or from one further thread, and let that end before the next one starts."
)


class Callers:
    """Admits the main thread, the group's creator, autograd's threads, and one other thread at a time."""

    def __init__(self) -> None:
        self._process, self._own = os.getpid(), (threading.get_ident(), threading.main_thread().ident)
        self._guest: threading.Thread | None = None
        self._admitting = threading.Lock()
        self.busy = threading.RLock()  # held during a collective

    def tag(self) -> str | None:
        """Returns a suffix for the collective's tag, or None if this thread is not admitted.

        The suffix lets the ranks notice if their threads take turns differently.
        """
        if os.getpid() != self._process:
            raise RuntimeError(
                "Sharded layers were used in a forked process, such as a DataLoader's worker, which is not one of "
                "the ranks. Run the model in the step, or give the worker a full copy from before the Trainer call."
            )
        if threading.get_ident() in self._own or in_backward_pass():
            return ""
        with self._admitting:
            if self._guest is None or not self._guest.is_alive():
                self._guest = threading.current_thread()
            return " in another thread" if self._guest is threading.current_thread() else None
