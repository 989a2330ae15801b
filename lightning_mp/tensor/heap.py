"""Returns freed memory to the system. glibc keeps it if it lies between live tensors, as it does after sharding."""

import ctypes
import sys

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release() -> None:
    if _trim is not None:
        _trim(0)
