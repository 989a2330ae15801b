"""glibc keeps freed memory that lies between live tensors, as whole temporaries do between the slices cut from them."""

import ctypes
import sys

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release() -> None:
    if _trim is not None:
        _trim(0)
