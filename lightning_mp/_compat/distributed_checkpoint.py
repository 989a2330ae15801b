"""The private parts of torch.distributed.checkpoint's file format."""

from typing import IO, Any

from torch.distributed.checkpoint import filesystem, utils

StorageInfo: Any = filesystem._StorageInfo  # an entry's file, offset and length

# What a pickled index refers to, besides public names.
PRIVATE_GLOBALS = {("torch.serialization", "_get_layout"), (filesystem.__name__, "_StorageInfo")}


def entry_in(file: Any, place: Any) -> IO[bytes]:
    """The part of `file` that holds one entry, as a file."""
    return utils._create_file_view(file, place.offset, place.length)  # type: ignore[return-value]
