"""What differs between operating systems."""

import signal
import threading


def signal_main_thread(number: int) -> None:
    """From another thread. Only a signal aimed at the main thread ends its wait, and Windows cannot aim one."""
    if hasattr(signal, "pthread_kill"):
        signal.pthread_kill(threading.main_thread().ident or 0, number)
    else:
        signal.raise_signal(number)
