"""The sharded checkpoint: a folder in torch.distributed.checkpoint's format.

Tensors stand under their paths in an ordinary checkpoint, joined by dots, with their whole shapes. The entry
`lightning_mp` holds the format's version and the rest of the checkpoint, with a meta tensor in place of each of them.
Every save writes its data into a new subfolder and then replaces `.metadata`, so a save that stops changes nothing.
Older data is removed only by a save that has succeeded (see `removal.py`).
"""

import os
import pickle
import secrets
from bisect import bisect_left, bisect_right
from collections import defaultdict
from contextlib import suppress
from functools import partial
from typing import Any

import fsspec
import numpy as np
import torch
from torch import Tensor

from lightning_mp.checkpoint import contents, drafts, fragments, gathering, index, parts, removal, single, storage
from lightning_mp.checkpoint.contents import AnyContents
from lightning_mp.checkpoint.index import Chunk
from lightning_mp.checkpoint.lazy import tensor as lazy_tensor
from lightning_mp.checkpoint.walk import Path, replaced, with_whole_objects
from lightning_mp.comm.group import Group
from lightning_mp.comm.mesh import Mesh
from lightning_mp.params.layout import Layout
from lightning_mp.tensor.placement import Shard
from lightning_mp.tensor.sharded import ShardedTensor

FORMAT_VERSION = 1
FEW_CHUNKS = 16  # a small tensor that is stored in more is read late too, so that a rank needs only its own chunks
_SAVING = "saving a sharded checkpoint"


def is_folder(path: Any) -> bool:
    if str(path).startswith(("http://", "https://")):
        return False
    return storage.kind(*fsspec.core.url_to_fs(str(path))) == "directory"


def is_ours(path: Any) -> bool:
    """A `CheckpointIO` plugin may write folders too."""
    return is_folder(path) and removal.holds_a_save(*fsspec.core.url_to_fs(str(path)))


def _key(path: Path) -> str:
    return ".".join(map(str, path))


class _Share:
    """What one rank writes."""

    def __init__(self, writers: Mesh) -> None:
        self._writers = writers
        self.values: list[parts.Value] = []
        self.tensors: dict[str, Tensor] = {}  # all that are set aside, as meta tensors
        self.layouts: dict[str, Layout] = {}
        # What the ranks that share a tensor must agree on, for those within a replica and for those across replicas.
        self.in_replica: dict[str, str] = {}
        self.in_world: dict[str, str] = {}

    def set_aside(self, tensor: Tensor, place: Path) -> Tensor:
        """Take this rank's chunks of a tensor. Returns what stands for it in the rest of the checkpoint."""
        listed = isinstance(tensor, ShardedTensor) or place[0] in ("state_dict", "optimizer_states")
        if not listed or tensor.layout != torch.strided or tensor.is_quantized or not tensor.numel():
            return tensor
        key, layout = _key(place), Layout.of(tensor, self._writers)
        if key in self.tensors:
            raise ValueError(f"Two tensors of the checkpoint have the path {key}. Rename a key of one of them.")
        if isinstance(tensor, ShardedTensor):
            is_own = layout.stored is None or layout.stored.group is self._writers.model
            (self.in_replica if is_own else self.in_world)[key] = f"{tensor.label} {tensor.shape} {tensor.dtype}"
        self.values += [(key, Chunk(offsets, tuple(part.shape)), part) for offsets, part in layout.chunks(tensor)]
        self.layouts[key], self.tensors[key] = layout, torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        return self.tensors[key]


def save(checkpoint: dict[str, Any], path: Any, mesh: Mesh | None, storage_options: dict | None = None) -> None:
    """Collective. Each rank writes what it holds. Without a mesh, this process writes it all."""
    if mesh is None:
        mesh = Mesh.fake(1, 1)
    else:
        checkpoint = with_whole_objects(checkpoint, gathering.collector(mesh))
    share = _Share(mesh)
    rest = replaced(checkpoint, share.set_aside)
    _check_labels(share.in_replica, mesh.model)
    _check_labels(share.in_world, mesh.world)
    if mesh.world.rank == 0:
        share.values.append((index.REST, None, {"format_version": FORMAT_VERSION, "checkpoint": rest}))
    with drafts.writer() as writer:
        _write(share, path, mesh, storage_options, writer)


def _write(share: _Share, path: Any, mesh: Mesh, storage_options: dict | None, writer: str) -> None:
    rank, subfolder = mesh.world.rank, f"data-{secrets.token_hex(4)}"
    is_link, created = False, list[str]()  # the folders that rank 0 makes, the outer one first
    try:
        with single.failing_together(mesh, path):
            files, place = fsspec.core.url_to_fs(str(path), **(storage_options or {}))
            if rank == 0:
                # A link leads to another checkpoint. So the folder is written beside it, and then takes its place.
                is_link = storage.is_link(files, place)
                root = drafts.beside(place, writer) if is_link else place
                created = [root] * _is_new(files, root) + [f"{root}/{subfolder}"]
                draft = drafts.beside(f"{root}/{subfolder}/{index.NAME}", writer)
                with storage.creating(files, draft):  # it tells other jobs that the subfolder is being written
                    pass
        chosen = subfolder, is_link and writer, list(share.tensors)
        subfolder, link_writer, keys = mesh.world.broadcast_object(chosen, 0, _SAVING)
        root = drafts.beside(place, link_writer) if link_writer else place
        fragment, table = b"", (0, 0, 0)
        with single.failing_together(mesh, path):
            if share.values:
                numbers = {key: number for number, key in enumerate(keys)}
                fragment, table = parts.write(files, root, contents.file_of(subfolder, rank), share.values, numbers)
        joined, tables = _to_rank_zero(fragment, table, mesh.world)
    except BaseException:
        if created:
            storage.discard(files, created.pop())
        with suppress(Exception):
            if created:  # another job may be saving into it by now
                storage.remove_if_empty(files, created.pop())
        raise
    # From here on a failure removes nothing, since a call that raised may still have replaced the index.
    with single.failing_together(mesh, path):
        if rank == 0:
            _commit(files, draft, share, joined, tables)
        if is_link:
            storage.replace_link(place, root)
    if rank == 0:
        with suppress(Exception):  # the checkpoint is whole, and the next save tries again
            removal.remove_unused_data(files, place, subfolder)
        storage.discard_abandoned_drafts(files, place)


def _is_new(files: Any, root: str) -> bool:
    """Whether nothing is there yet. It raises if a save would destroy what is."""
    kind = storage.kind(files, root)
    if kind == "file":
        raise FileExistsError("it is a file, and a sharded checkpoint is a folder; choose another name")
    if kind is not None and removal.end_of_index(files, root) is not None and not removal.holds_a_save(files, root):
        raise FileExistsError(f"its {index.NAME} was not written by lightning_mp; choose another name, or remove it")
    return kind is None


def _check_labels(labels: dict[str, str], group: Group) -> None:
    """Collective. The slices under one key must be of one tensor."""
    first, *others = group.distinct(labels, "comparing the checkpoints").values()
    differing = {key for theirs in others for key, _ in first.items() ^ theirs.items()}
    if differing:
        raise ValueError(
            f"The ranks have slices of different tensors at {min(differing)} of the checkpoint, so it is not written. "
            "Keep lists of sharded tensors in the same order on all ranks: sort any set that they are made from."
        )


def _to_rank_zero(fragment: bytes, table: tuple[int, int, int], world: Group) -> tuple[Any, list[list[int]]]:
    """Collective. All fragments as one buffer, which only rank 0 gets, and each number of `table` for all ranks."""
    if world.size == 1:
        return fragment, [[number] for number in table]
    mine = torch.tensor([len(fragment), *table], device="cpu")
    lengths, *tables = world.all_gather(mine, [len(mine)] * world.size, _SAVING).view(world.size, -1).T.tolist()
    joined = world.gather(torch.from_numpy(np.frombuffer(fragment, np.uint8).copy()), lengths, 0, _SAVING)
    return None if joined is None else joined.numpy().data, tables


def _commit(files: Any, draft: str, share: _Share, joined: Any, tables: list[list[int]]) -> None:
    root, subfolder = os.path.split(os.path.dirname(draft))
    files.invalidate_cache()
    if storage.count_in(files, f"{root}/{subfolder}", ".distcp") < np.count_nonzero(tables[1]):
        raise OSError("rank 0 cannot see the other ranks' files; a sharded checkpoint needs storage that all share")
    storage.sync_folder(files, f"{root}/{subfolder}")
    chunkings = {key: share.layouts[key].chunking(tensor.shape) for key, tensor in share.tensors.items()}
    buffers = [fragments.head(share.tensors), joined]
    buffers.append(index.ending(buffers, contents.describe(subfolder, chunkings, tables)))
    with storage.creating(files, draft) as file:
        for buffer in buffers:
            file.write(buffer)
    files.invalidate_cache()
    if files.info(draft)["size"] != sum(map(len, buffers)):
        raise OSError(f"{index.NAME} did not arrive whole")
    before = removal.end_of_index(files, root)
    storage.move(files, draft, f"{root}/{index.NAME}")
    after = removal.end_of_index(files, root)  # another job may have replaced it again
    if after == before or not index.is_sealed(after or b""):
        raise OSError(f"the file system did not replace {index.NAME}")
    storage.sync_folder(files, os.path.dirname(root))


def _open(reader: parts.Reader, ranks: Group | None) -> AnyContents:
    """With `ranks` it is collective: each rank checks a share of the folder, and all raise if any of it is damaged."""
    if ranks is None:
        return reader.read_contents()
    problem = None
    try:
        found = reader.read_contents()
        reader.check_index(found.blocks, ranks.rank, ranks.size)
        reader.check(found.share(ranks.rank, ranks.size))
    except (OSError, RuntimeError, MemoryError) as error:
        problem = error
    for theirs in ranks.distinct(problem, "checking a sharded checkpoint").values():
        if theirs is not None:
            raise problem or theirs
    return found


def _read(reader: parts.Reader, found: AnyContents, key: str, like: Tensor, part: Shard | None) -> Tensor:
    """A whole tensor, or this rank's `part`. Only the chunks that have some of it are looked at."""
    axis, edges, _ = found.chunking(key)
    if len(edges) == 2 and part is None:
        return reader.load(found.entry(key, 0))
    along = axis if part is None else part.axis % like.ndim
    ranges = [(0, edges[-1])] if part is None else part.cut.ranges_of(part.group.rank)
    shape = like.shape if part is None else part.shape_of(like.shape, part.group.rank)
    value = torch.empty(shape, dtype=like.dtype, device="cpu")
    copies: dict[int, list[tuple[Tensor, int]]] = defaultdict(list)  # for a chunk: a target, and where it starts in it
    for (start, stop), piece in zip(ranges, value.split([stop - start for start, stop in ranges] or 1, along)):
        low, high = (start, stop) if along == axis else (0, edges[-1])
        for chunk in range(bisect_right(edges, low) - 1, bisect_left(edges, high)):
            first, last = max(low, edges[chunk]), min(high, edges[chunk + 1])
            target = piece.narrow(axis, first - low, last - first)
            copies[chunk].append((target, first - edges[chunk] if along == axis else start))
    for chunk, targets in copies.items():
        source = reader.load(found.entry(key, chunk))
        for target, start in targets:
            target.copy_(source.narrow(along, start, target.shape[along]))
    return value


def load(path: Any, weights_only: bool | None, lazy: bool, ranks: Group | None = None) -> dict[str, Any]:
    """The ordinary checkpoint. With `lazy`, large tensors are read, and checked, when they are used.

    Such a tensor may be read on some ranks only, or never. So if `ranks` load together, they check all of it first.
    """
    reader = parts.Reader(path)
    found = _open(reader, ranks if lazy else None)
    if not lazy:
        reader.check_index(found.blocks, 0, 1)

    def bring_back(tensor: Tensor, place: Path) -> Tensor:
        if not tensor.is_meta or (key := _key(place)) not in found:
            return tensor
        later = partial(_read, reader, found, key, tensor)
        is_costly = tensor.nbytes >= single.LAZY_BYTES or len(found.chunking(key).edges) - 1 > FEW_CHUNKS
        return lazy_tensor(path, later, tensor) if lazy and is_costly else later(None)

    if index.REST not in found:
        raise ValueError(f"{path} was not written by lightning_mp. Convert it with the tool that wrote it.")
    try:
        saved = reader.load(found.entry(index.REST, 0), weights_only)
    except pickle.UnpicklingError as error:
        raise pickle.UnpicklingError(f"Cannot load {path}. {error}") from None
    if saved["format_version"] > FORMAT_VERSION:
        raise ValueError(f"{path} has format version {saved['format_version']}. Upgrade lightning_mp to read it.")
    return replaced(saved["checkpoint"], bring_back)
