"""The header, by which ranks check that they are running the same collective.

Every collective has a header of fixed length, which holds its tag, shape and dtype and a checksum. A rank that sees
another header than its own calls `Health.fail_on_mismatch`. The transports differ only in how the header travels:

- Shared memory puts it beside the data.
- gloo sends it with a small tensor, or else compares it in torch.distributed's store.
- NCCL cannot carry it, so the hosts compare it before they queue the collective. In a steady step they do not wait for
  that. They fold it into the checksum of their next header, and the watchdog compares the headers of stalled ranks.
"""

import zlib
from functools import lru_cache

import torch

HEADER_BYTES = 128
_TEXT_BYTES = HEADER_BYTES - len("#00000000")


@lru_cache(maxsize=4096)
def make_header(tag: str, shape: object, dtype: torch.dtype, history: int) -> bytes:
    """Returns a header. Its checksum covers the untruncated text and `history`, the checksum of earlier headers."""
    text = (tag if shape is None else f"{tag} {shape} {str(dtype).removeprefix('torch.')}").encode()
    return b"%s#%08x" % (text[:_TEXT_BYTES].ljust(_TEXT_BYTES), zlib.crc32(text, history))


def describe(header: bytes) -> str:
    """Returns the header's text, for a message."""
    return header[:_TEXT_BYTES].decode(errors="replace").strip()
