"""Writes and reads the index of torch.distributed.checkpoint (DCP): a pickled `Metadata` at the start of `.metadata`.

We write it so that DCP's tools can open our folders, and read it only in folders of releases that wrote nothing else.

Why this file emits pickle opcodes: the index has several Python objects for each chunk of each rank, so a million
chunks for 1,000 tensors on 1,024 ranks. DCP's own writer sends them all to rank 0, which unpickles and pickles them
while the others wait. Here each rank encodes only its own chunks, and rank 0 concatenates bytes:

    head        builds a `Metadata` without chunks, and keeps its lists and dicts in pickle's memo (numbered variables)
    fragments   one from each rank; it appends that rank's chunks to those lists and dicts
    STOP

The result is an ordinary pickle of protocol 3 that names only torch's classes. `pickletools.dis` shows it.
"""

import io
import pickle
from collections import defaultdict
from collections.abc import Iterable, Mapping
from enum import Enum, EnumType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION

from lightning_mp._compat.distributed_checkpoint import PRIVATE_GLOBALS, StorageInfo
from lightning_mp.checkpoint import index
from lightning_mp.checkpoint.index import SKELETON, Chunk, Contents, Entry
from lightning_mp.params.layout import Chunking

# The slots of the memo: four classes, two dicts of the index, two temporaries, and then two slots for each tensor.
_CLASSES = (torch.Size, metadata.ChunkStorageMetadata, metadata.MetadataIndex, StorageInfo)
_SIZE, _CHUNK, _INDEX, _INFO, _STORAGE_DATA, _CHECKSUMS, _FILE, _KEY, _FIRST_TENSOR = range(1, 10)


def encode(tensors: Mapping[str, Tensor], fragments: bytes | memoryview) -> list[bytes | memoryview]:
    """Returns the buffers of the pickle, given all ranks' fragments. A tensor's number is its position in `tensors`."""
    shared = [*map(_constant, _CLASSES), pickle.EMPTY_DICT, pickle.EMPTY_DICT]
    head = [pickle.PROTO + b"\x03", *(_store(slot, value) for slot, value in enumerate(shared, _SIZE))]
    described = {SKELETON: _call(_constant(metadata.BytesStorageMetadata))}
    for number, (key, tensor) in enumerate(tensors.items()):
        name, chunks = _slots_of_tensor(number)
        head += _store(name, _constant(key)), _store(chunks, pickle.EMPTY_LIST)
        properties = _call(_constant(metadata.TensorProperties), _constant(tensor.dtype))
        size = _call(_load(_SIZE), _constant(tuple(tensor.shape)))
        described[key] = _call(_constant(metadata.TensorStorageMetadata), properties, size, _load(chunks))
    version = _constant(CURRENT_DCP_VERSION)
    attributes = {"storage_data": _load(_STORAGE_DATA), "checksums": _load(_CHECKSUMS), "version": version}
    head += _call(_constant(metadata.Metadata), _dict(described)), _dict(attributes), pickle.BUILD
    return [b"".join(head), fragments, pickle.STOP]


def fragment(file: str, entries: Iterable[tuple[Entry, Chunk | None]], numbers: Mapping[str, int]) -> bytes:
    """Returns the opcodes that add one file's entries to the index. They leave pickle's stack as it was."""
    opcodes = [_store(_FILE, _constant(file))]
    for entry, chunk in entries:
        if chunk is None:
            key = _call(_load(_INDEX), _constant(entry.key))
        else:  # chunks.append(ChunkStorageMetadata(offsets, sizes))
            name, chunks = _slots_of_tensor(numbers[entry.key])
            offsets, sizes = (_call(_load(_SIZE), _constant(each)) for each in chunk)
            opcodes += _load(chunks), _call(_load(_CHUNK), offsets, sizes), pickle.APPEND, pickle.POP
            key = _call(_load(_INDEX), _load(name), _constant(chunk.offsets))
        # storage_data[key] = StorageInfo(file, offset, length); checksums[key] = checksum
        info = _call(_load(_INFO), _load(_FILE), _constant(entry.offset), _constant(entry.length))
        opcodes.append(_store(_KEY, key))
        for slot, value in ((_STORAGE_DATA, info), (_CHECKSUMS, _constant(entry.checksum))):
            opcodes += _load(slot), _load(_KEY), value, pickle.SETITEM, pickle.POP
    return b"".join(opcodes)


def _slots_of_tensor(number: int) -> tuple[int, int]:
    """Returns the slots that hold a tensor's key and its list of chunks."""
    return _FIRST_TENSOR + 2 * number, _FIRST_TENSOR + 2 * number + 1


def _constant(value: Any) -> bytes:
    """Returns opcodes that push a class, string, number or flat tuple of numbers. These overwrite only slot 0."""
    return pickle.dumps(value, 3)[2:-1]


def _load(slot: int) -> bytes:
    return pickle.BINGET + bytes([slot]) if slot < 256 else pickle.LONG_BINGET + slot.to_bytes(4, "little")


def _store(slot: int, value: bytes) -> bytes:
    return value + pickle.LONG_BINPUT + slot.to_bytes(4, "little") + pickle.POP


def _call(function: bytes, *arguments: bytes) -> bytes:
    return function + pickle.MARK + b"".join(arguments) + pickle.TUPLE + pickle.REDUCE


def _dict(items: Mapping[str, bytes]) -> bytes:
    return pickle.MARK + b"".join(_constant(key) + value for key, value in items.items()) + pickle.DICT


def decode(content: bytes) -> Any:
    """Returns the `Metadata` in a `.metadata` file. The first release wrote no checksums, for entries or the file."""
    if index.has_checksum(content):
        index.verify(content)
    decoded = _RestrictedUnpickler(io.BytesIO(content)).load()
    if not isinstance(decoded, metadata.Metadata):
        raise ValueError("it holds no index")
    if hasattr(decoded, "checksums") and not index.has_checksum(content):
        raise ValueError("its checksum is missing")
    return decoded


def to_contents(decoded: Any) -> tuple[Contents, dict[int, np.ndarray]]:
    """Returns the contents, and the tables by rank, that this release would have written beside the `Metadata`."""
    checksums = getattr(decoded, "checksums", None)
    entries, chunks = defaultdict(list), defaultdict(list)
    for key, info in decoded.storage_data.items():
        subfolder, _, name = info.relative_path.partition("/")
        writer, checksum = int(name.split("_")[2]), index.NO_CHECKSUM if checksums is None else checksums[key]
        entries[writer].append((Entry(key.fqn, name, info.offset, info.length, checksum), key.offset or ()))
        if key.fqn != SKELETON:
            chunks[key.fqn].append((key.offset, writer))
    chunkings = {}
    for key, found in chunks.items():
        offsets, writers = zip(*sorted(found))
        axis = next((axis for axis, offset in enumerate(offsets[-1]) if offset), 0)
        shape = decoded.state_dict_metadata[key].size or (1,)
        chunkings[key] = Chunking(axis, [*map(sum, offsets), shape[axis]], list(writers))
    numbers = index.number_keys(chunkings)
    tables = {writer: index.make_table(entries[writer], numbers) for writer in range(max(entries) + 1)}
    return Contents.of(subfolder, chunkings, [[0] * len(tables)] * 3), tables


class _RestrictedUnpickler(pickle.Unpickler):
    """Accepts only the classes that DCP's index consists of, so that opening a folder cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("builtins", "getattr"):
            return _enum_member
        allowed = {
            "torch": name == "Size" or isinstance(vars(torch).get(name), torch.dtype),
            metadata.__name__: name.endswith(("Metadata", "MetadataIndex", "Properties", "Meta", "ENCODING")),
        }
        if not (allowed.get(module) or (module, name) in PRIVATE_GLOBALS) or "." in name:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which no checkpoint of lightning_mp does")
        return super().find_class(module, name)


def _enum_member(kind: Any, name: str) -> Enum:
    """Replaces `getattr`, with which early releases of Python 3.11 pickle a member of an enum."""
    if not isinstance(kind, EnumType):
        raise pickle.UnpicklingError("it refers to builtins.getattr, which no checkpoint of lightning_mp does")
    return kind[name]
