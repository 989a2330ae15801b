"""The sharded checkpoint: a folder in the format of torch.distributed.checkpoint, which all ranks write in parallel.

A tensor's key is its path in an ordinary checkpoint, joined by dots. `index.py` describes the files. A save writes its
data into a new subfolder and commits by replacing `.metadata`, so a save that stops before that changes nothing. Older
data is removed only after the commit (see `removal.py`).
"""

import io
import os
import pickle
import secrets
import zlib
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from fsspec import AbstractFileSystem
from torch import Tensor

from lightning_mp.checkpoint import drafts, errors, index, removal, storage, torch_index
from lightning_mp.checkpoint import lazy as lazy_tensors
from lightning_mp.checkpoint.index import Chunk, Contents, Entry
from lightning_mp.checkpoint.parts import Reader
from lightning_mp.checkpoint.stream import TensorStream
from lightning_mp.checkpoint.walk import Path, replaced
from lightning_mp.comm.group import Group
from lightning_mp.comm.mesh import Mesh
from lightning_mp.params.layout import Layout
from lightning_mp.tensor.sharded import ShardedTensor

FORMAT_VERSION = 1
FEW_CHUNKS = 16  # A tensor in more chunks is loaded lazily even if it is small, so that a rank reads only its own.
_TAG = "saving a sharded checkpoint"


def is_folder(path: Any) -> bool:
    if str(path).startswith(("http://", "https://")):
        return False
    return storage.kind(*storage.resolve(path)) == "directory"


def is_ours(path: Any) -> bool:
    """Returns whether `path` is a folder that we have saved to, and not one that a `CheckpointIO` plugin wrote."""
    return is_folder(path) and removal.holds_a_save(*storage.resolve(path))


def _key(path: Path) -> str:
    return ".".join(map(str, path))


class _LocalChunks:
    """Collects what this rank writes."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self.values: list[tuple[str, Chunk | None, Any]] = []  # The skeleton has no `Chunk`.
        self.placeholders: dict[str, Tensor] = {}  # a meta tensor for each key, whichever ranks write it
        self.layouts: dict[str, Layout] = {}
        # Descriptions of the sharded tensors, which must be equal within a tensor-parallel group or on all ranks.
        self.labels_in_group: dict[str, str] = {}
        self.labels_in_world: dict[str, str] = {}

    def add(self, tensor: Tensor, path: Path) -> Tensor:
        """Takes this rank's chunks of a tensor, and returns what replaces the tensor in the skeleton."""
        gets_a_key = isinstance(tensor, ShardedTensor) or path[0] in ("state_dict", "optimizer_states")
        if not gets_a_key or tensor.layout != torch.strided or tensor.is_quantized or not tensor.numel():
            return tensor
        key, layout = _key(path), Layout.of(tensor, self._mesh)
        if key in self.layouts:
            raise ValueError(f"Two tensors of the checkpoint have the path {key}. Rename a key of one of them.")
        if isinstance(tensor, ShardedTensor):
            in_group = layout.stored is None or layout.stored.group is self._mesh.model
            labels = self.labels_in_group if in_group else self.labels_in_world
            labels[key] = f"{tensor.label} {tensor.shape} {tensor.dtype}"
        self.values += [(key, Chunk(offsets, tuple(value.shape)), value) for offsets, value in layout.chunks(tensor)]
        self.layouts[key], self.placeholders[key] = layout, torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        return self.placeholders[key]


def save(checkpoint: dict[str, Any], path: Any, mesh: Mesh | None, storage_options: dict | None = None) -> None:
    """Writes the folder, as a collective. Without a mesh, this process writes all of it."""
    replace = replaced if mesh is None else TensorStream(mesh).replace
    mesh = mesh or Mesh.fake(1, 1)
    chunks = _LocalChunks(mesh)
    skeleton = replace(checkpoint, chunks.add)
    _check_labels(chunks.labels_in_group, mesh.model)
    _check_labels(chunks.labels_in_world, mesh.world)
    if mesh.world.rank == 0:
        chunks.values.append((index.SKELETON, None, {"format_version": FORMAT_VERSION, "checkpoint": skeleton}))
    with drafts.writer() as writer:
        _write(chunks, path, mesh, storage_options or {}, writer)


def _check_labels(labels: dict[str, str], group: Group) -> None:
    """Raises on all ranks of `group` unless their shards under each key belong to the same tensor."""
    first, *others = group.distinct(labels, "comparing the checkpoints").values()
    differing = {key for theirs in others for key, _ in first.items() ^ theirs.items()}
    if differing:
        raise ValueError(
            f"The ranks have shards of different tensors at {min(differing)} of the checkpoint, so it is not written. "
            "Keep lists of sharded tensors in the same order on all ranks: sort any set that they are made from."
        )


def _write(chunks: _LocalChunks, path: Any, mesh: Mesh, storage_options: dict, writer: str) -> None:
    """Rank 0 creates the subfolder, each rank writes its data file, and rank 0 commits and removes older data."""
    rank, subfolder = mesh.world.rank, f"data-{secrets.token_hex(4)}"
    is_link, created = False, list[str]()  # the folders that rank 0 creates, the outer one first
    try:
        with errors.writing(path, mesh):
            fs, target = storage.resolve(path, **storage_options)
            if rank == 0:
                # A link leads to another checkpoint, so the folder is written beside the link and then replaces it.
                is_link = storage.is_link(fs, target)
                root = drafts.beside(target, writer) if is_link else target
                created = [root] * _check_target(fs, root) + [f"{root}/{subfolder}"]
                draft = drafts.beside(f"{root}/{subfolder}/{index.NAME}", writer)
                with storage.creating(fs, draft):  # The empty draft tells other jobs that the subfolder is in use.
                    pass
        choices = subfolder, is_link and writer, list(chunks.placeholders)
        subfolder, link_writer, keys = mesh.world.broadcast_object(choices, 0, _TAG)
        root = drafts.beside(target, link_writer) if link_writer else target
        fragment, table = b"", (0, 0, 0)
        with errors.writing(path, mesh):
            if chunks.values:
                fragment, table = _write_data(fs, root, index.data_file(subfolder, rank), chunks, keys)
        fragments, tables = _gather_index(fragment, table, mesh.world)
    except BaseException:
        if created:
            storage.discard(fs, created.pop())
        with suppress(Exception):
            if created:  # Another job may be saving into the outer folder by now.
                storage.remove_if_empty(fs, created.pop())
        raise
    # From here on a failure removes nothing, since a call that raised may still have replaced the index.
    with errors.writing(path, mesh):
        if rank == 0:
            chunkings = {key: chunks.layouts[key].chunking(each.shape) for key, each in chunks.placeholders.items()}
            buffers = torch_index.encode(chunks.placeholders, fragments)
            _commit(fs, root, draft, buffers, Contents.of(subfolder, chunkings, tables))
        if is_link:
            storage.replace_link(target, root)
    if rank == 0:
        with suppress(Exception):  # The checkpoint is complete, and the next save tries this again.
            removal.remove_unused_data(fs, target, subfolder)
        storage.discard_abandoned_drafts(fs, target)


def _check_target(fs: AbstractFileSystem, root: str) -> bool:
    """Raises if a save to `root` would destroy something that is not ours. Returns whether the folder is new."""
    kind = storage.kind(fs, root)
    if kind == "file":
        raise FileExistsError("it is a file, and a sharded checkpoint is a folder; choose another name")
    if kind is not None and removal.index_footer(fs, root) is not None and not removal.holds_a_save(fs, root):
        raise FileExistsError(f"its {index.NAME} was not written by lightning_mp; choose another name, or remove it")
    return kind is None


def _write_data(
    fs: AbstractFileSystem, root: str, name: str, chunks: _LocalChunks, keys: list[str]
) -> tuple[bytes, tuple[int, int, int]]:
    """Writes this rank's file. Returns its fragment of torch's index, and its table's offset, length and CRC-32."""
    entries, offset, numbers = [], 0, index.number_keys(keys)
    with storage.creating(fs, f"{root}/{name}") as file:
        for key, chunk, value in chunks.values:
            buffer = io.BytesIO()
            torch.save(value if chunk is None else _compact(value), buffer)
            content = buffer.getvalue()
            file.write(content)
            entries.append((Entry(key, name, offset, len(content), zlib.crc32(content)), chunk))
            offset += len(content)
        table = index.make_table(((entry, chunk.offsets if chunk else ()) for entry, chunk in entries), numbers)
        file.write(table.tobytes())
    storage.check_size(fs, f"{root}/{name}", offset + table.nbytes)
    return torch_index.fragment(name, entries, numbers), (offset, table.nbytes, zlib.crc32(table.tobytes()))


def _compact(tensor: Tensor) -> Tensor:
    """Returns a CPU tensor that fills its storage, since `torch.save` writes all of a view's storage."""
    tensor = tensor.cpu()
    return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()


def _gather_index(fragment: bytes, table: tuple[int, int, int], world: Group) -> tuple[Any, list[list[int]]]:
    """Returns all ranks' fragments as one buffer, which only rank 0 gets, and the `tables` of the contents."""
    if world.size == 1:
        return fragment, [[number] for number in table]
    mine = torch.tensor([len(fragment), *table], device="cpu")
    lengths, *tables = world.all_gather(mine, [len(mine)] * world.size, _TAG).view(world.size, -1).T.tolist()
    fragments = world.gather(torch.from_numpy(np.frombuffer(fragment, np.uint8).copy()), lengths, 0, _TAG)
    return None if fragments is None else fragments.numpy().data, tables


def _commit(fs: AbstractFileSystem, root: str, draft: str, buffers: list, contents: Contents) -> None:
    """Writes torch's index from `buffers` and the contents into `draft`, and moves that to `.metadata`."""
    fs.invalidate_cache()
    data_files = list(filter(index.DATA_FILE.fullmatch, storage.names_in(fs, f"{root}/{contents.subfolder}")))
    if len(data_files) < np.count_nonzero(contents.tables[1]):
        raise OSError("rank 0 cannot see the other ranks' files; a sharded checkpoint needs a shared file system")
    storage.sync_folder(fs, f"{root}/{contents.subfolder}")
    buffers = [*buffers, index.encode(buffers, contents)]
    with storage.creating(fs, draft) as file:
        for buffer in buffers:
            file.write(buffer)
    storage.check_size(fs, draft, sum(map(len, buffers)))
    before = removal.index_footer(fs, root)
    storage.move(fs, draft, f"{root}/{index.NAME}")
    after = removal.index_footer(fs, root)  # It need not be ours, since another job may have replaced it again.
    if after == before or not index.has_checksum(after or b""):
        raise OSError(f"the file system did not replace {index.NAME}")
    storage.sync_folder(fs, os.path.dirname(root))


def load(path: Any, weights_only: bool | None, lazy: bool, ranks: Group | None = None) -> dict[str, Any]:
    """Returns the ordinary checkpoint. With `lazy`, large tensors are read and checked only when they are used.

    A lazy tensor may be read on only some ranks, or never. So if `ranks` is given, they first check the entire folder
    between them, as a collective.
    """
    reader = _open_and_check(path, ranks) if lazy and ranks is not None else Reader(path)
    if not lazy:
        reader.check_torch_index(0, 1)

    def restore(tensor: Tensor, location: Path) -> Tensor:
        if not tensor.is_meta or (key := _key(location)) not in reader.contents.tensors:
            return tensor
        read = partial(reader.read_tensor, key, tensor)
        is_costly = tensor.nbytes >= lazy_tensors.MIN_BYTES or len(reader.contents.chunking(key).writers) > FEW_CHUNKS
        return lazy_tensors.in_checkpoint(path, read, tensor) if lazy and is_costly else read(None)

    try:
        saved = reader.read_skeleton(weights_only)
    except pickle.UnpicklingError as error:
        raise pickle.UnpicklingError(f"Cannot load {path}. {error}") from None
    if saved["format_version"] > FORMAT_VERSION:
        raise ValueError(f"{path} has format version {saved['format_version']}. Upgrade lightning_mp to read it.")
    return replaced(saved["checkpoint"], restore)


def _open_and_check(path: Any, ranks: Group) -> Reader:
    """Opens the folder. Each rank checks a fraction of it, and all raise if any of it is damaged."""
    error = None
    try:
        reader = Reader(path)
        reader.check_torch_index(ranks.rank, ranks.size)
        reader.check_data(ranks.rank, ranks.size)
    except (OSError, RuntimeError, MemoryError, ValueError) as caught:
        error = caught
    for reported in ranks.distinct(error, "checking a sharded checkpoint").values():
        if reported is not None:
            raise error or reported
    return reader
