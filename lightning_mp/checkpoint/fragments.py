"""Pickles torch's index in fragments, so that each rank encodes only its own entries.

The index has an entry for every chunk of every rank, and no rank could build all those objects in good time. But a
pickle is a program for a stack machine. Its head makes an empty index and leaves the index's lists and dicts in the
machine's memo. Each rank's fragment then adds to those. Rank 0 only writes the fragments one after the other.
"""

import pickle
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION

from lightning_mp._compat.distributed_checkpoint import StorageInfo
from lightning_mp.checkpoint.index import REST, Chunk, Entry

# The slots of the memo. The functions below take and return opcodes, most of which push one object.
_CLASSES = (torch.Size, metadata.ChunkStorageMetadata, metadata.MetadataIndex, StorageInfo)
_SIZE, _CHUNK, _INDEX, _INFO, _PLACES, _CHECKSUMS, _FILE, _CURRENT, _FIRST_TENSOR = range(1, 10)


def _plain(value: Any) -> bytes:
    """For a class, a string, a number or a flat tuple of numbers. Those use only slot 0 of the memo."""
    return pickle.dumps(value, 3)[2:-1]


def _get(slot: int) -> bytes:
    return pickle.BINGET + bytes([slot]) if slot < 256 else pickle.LONG_BINGET + slot.to_bytes(4, "little")


def _call(function: bytes, *arguments: bytes) -> bytes:
    return function + pickle.MARK + b"".join(arguments) + pickle.TUPLE + pickle.REDUCE


def _dict(items: Mapping[str, bytes]) -> bytes:
    return pickle.MARK + b"".join(_plain(key) + value for key, value in items.items()) + pickle.DICT


def _store(slot: int, value: bytes) -> bytes:
    """It moves the object into the memo, and so pushes nothing."""
    return value + pickle.LONG_BINPUT + slot.to_bytes(4, "little") + pickle.POP


def _slots(number: int) -> tuple[int, int]:
    """Those of a tensor's key and of its list of chunks."""
    return _FIRST_TENSOR + 2 * number, _FIRST_TENSOR + 2 * number + 1


def head(tensors: Mapping[str, Tensor]) -> bytes:
    """The start of the pickle: an index of `tensors` that has no chunks yet. Their order gives them their numbers."""
    shared = [*map(_plain, _CLASSES), pickle.EMPTY_DICT, pickle.EMPTY_DICT]
    opcodes = [pickle.PROTO + b"\x03", *(_store(slot, value) for slot, value in enumerate(shared, _SIZE))]
    described = {REST: _call(_plain(metadata.BytesStorageMetadata))}
    for number, (key, tensor) in enumerate(tensors.items()):
        name, chunks = _slots(number)
        opcodes += _store(name, _plain(key)), _store(chunks, pickle.EMPTY_LIST)
        properties = _call(_plain(metadata.TensorProperties), _plain(tensor.dtype))
        size = _call(_get(_SIZE), _plain(tuple(tensor.shape)))
        described[key] = _call(_plain(metadata.TensorStorageMetadata), properties, size, _get(chunks))
    attributes = {"storage_data": _get(_PLACES), "checksums": _get(_CHECKSUMS), "version": _plain(CURRENT_DCP_VERSION)}
    return b"".join([*opcodes, _call(_plain(metadata.Metadata), _dict(described)), _dict(attributes), pickle.BUILD])


def fragment(file: str, entries: Iterable[tuple[Entry, Chunk | None]], numbers: Mapping[str, int]) -> bytes:
    """The opcodes that add one file's entries to the index. They leave pickle's stack as it was."""
    opcodes = [_store(_FILE, _plain(file))]
    for entry, chunk in entries:
        if chunk is None:
            key = _call(_get(_INDEX), _plain(entry.key))
        else:
            name, chunks = _slots(numbers[entry.key])
            offsets, sizes = (_call(_get(_SIZE), _plain(each)) for each in chunk)
            opcodes += _get(chunks), _call(_get(_CHUNK), offsets, sizes), pickle.APPEND, pickle.POP
            key = _call(_get(_INDEX), _get(name), _plain(chunk.offsets))
        place = _call(_get(_INFO), _get(_FILE), _plain(entry.offset), _plain(entry.length))
        opcodes.append(_store(_CURRENT, key))
        for slot, value in ((_PLACES, place), (_CHECKSUMS, _plain(entry.checksum))):
            opcodes += _get(slot), _get(_CURRENT), value, pickle.SETITEM, pickle.POP
    return b"".join(opcodes)
