"""Recognises running out of memory, so that it is not reported as a fault of a checkpoint."""

import re

# torch's allocator for the host raises a plain RuntimeError, and `load_state_dict` keeps only an error's text.
_WORDS = re.compile(r"out of memory|(can't|cannot) allocate memory|not enough memory|bad_alloc", re.IGNORECASE)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or _WORDS.search(str(error)) is not None
