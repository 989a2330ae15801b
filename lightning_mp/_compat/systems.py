"""What differs between operating systems."""

import signal
import threading


def signal_main_thread(number: int) -> None:
    """Signals the main thread from another one, which ends its wait. Windows can only signal the process."""
    if hasattr(signal, "pthread_kill"):
        signal.pthread_kill(threading.main_thread().ident or 0, number)
    else:
        signal.raise_signal(number)
