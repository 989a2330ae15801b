"""The private parts of torch.distributed.checkpoint's file format."""

from typing import IO, Any

from torch.distributed.checkpoint import filesystem, utils

StorageInfo: Any = filesystem._StorageInfo  # an entry's file, offset and length

# The private names that a pickled index refers to.
PRIVATE_GLOBALS = {("torch.serialization", "_get_layout"), (filesystem.__name__, "_StorageInfo")}


def entry_in(file: Any, entry: Any) -> IO[bytes]:
    """Returns a file object for the `entry.length` bytes of `file` at `entry.offset`."""
    return utils._create_file_view(file, entry.offset, entry.length)  # type: ignore[return-value]
