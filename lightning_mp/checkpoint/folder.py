"""The sharded checkpoint: a folder in torch.distributed.checkpoint's format.

Tensors stand under their paths in an ordinary checkpoint, joined by dots, with their whole shapes. The entry
`lightning_mp` holds the format's version and the rest of the checkpoint, with a meta tensor in place of each of them.
Every save writes its data into a new subfolder and then replaces `.metadata`, so a save that stops changes nothing.
Older data is removed only by a save that has succeeded.
"""

import os
import pickle
import re
import secrets
from contextlib import suppress
from functools import partial
from typing import Any

import fsspec
import torch
from torch import Tensor
from torch.distributed.checkpoint import planner
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties

from lightning_mp.checkpoint import gathering, index, parts, single, storage
from lightning_mp.checkpoint.lazy import tensor as lazy_tensor
from lightning_mp.checkpoint.walk import Path, replaced, with_whole_objects
from lightning_mp.comm.group import Group
from lightning_mp.comm.mesh import Mesh
from lightning_mp.parallel.layout import Layout
from lightning_mp.tensor import cut as cuts
from lightning_mp.tensor.placement import Shard
from lightning_mp.tensor.sharded import ShardedTensor

FORMAT_VERSION = 1
_REST = "lightning_mp"


def is_folder(path: Any) -> bool:
    if str(path).startswith(("http://", "https://")):
        return False
    return storage.kind(*fsspec.core.url_to_fs(str(path))) == "directory"


def is_data(name: str) -> bool:
    """Whether `name` is that of a save's subfolder."""
    return re.fullmatch("data-[0-9a-f]{8}", name) is not None


def is_ours(path: Any) -> bool:
    """A `CheckpointIO` plugin may write folders too."""
    return is_folder(path) and any(map(is_data, storage.names_in(*fsspec.core.url_to_fs(str(path)))))


def _key(path: Path) -> str:
    return ".".join(map(str, path))


class _Share:
    """What one rank writes."""

    def __init__(self, writers: Mesh) -> None:
        self._writers = writers
        self.items: list[planner.WriteItem] = []  # the entries, as the index describes them
        self.entries: dict[MetadataIndex, Any] = {}
        self.labels: dict[str, str] = {}  # which sharded tensor stands under a key

    def set_aside(self, tensor: Tensor, place: Path) -> Tensor:
        """Take this rank's chunks of a tensor. Returns what stands for it in the rest of the checkpoint."""
        listed = isinstance(tensor, ShardedTensor) or place[0] in ("state_dict", "optimizer_states")
        if not listed or tensor.layout != torch.strided or tensor.is_quantized or not tensor.numel():
            return tensor
        if isinstance(tensor, ShardedTensor):
            self.labels[_key(place)] = tensor.label
        for offsets, part in Layout.of(tensor, self._writers).chunks(tensor):
            key, chunk = MetadataIndex(_key(place), offsets), ChunkStorageMetadata(torch.Size(offsets), part.shape)
            described = planner.TensorWriteData(chunk, TensorProperties(tensor.dtype), tensor.shape)
            self.items.append(planner.WriteItem(key, planner.WriteItemType.SHARD, tensor_data=described))
            self.entries[key] = part
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    def add_rest(self, rest: dict[str, Any]) -> None:
        self.items.append(planner.WriteItem(MetadataIndex(_REST), planner.WriteItemType.BYTE_IO))
        self.entries[MetadataIndex(_REST)] = {"format_version": FORMAT_VERSION, "checkpoint": rest}


def save(checkpoint: dict[str, Any], path: Any, mesh: Mesh | None, storage_options: dict | None = None) -> None:
    """Collective. Each rank writes what it holds. Without a mesh, this process writes it all."""
    if mesh is None:
        share = _Share(Mesh.fake(1, 1))
        share.add_rest(replaced(checkpoint, share.set_aside))
    else:
        share = _Share(mesh)
        rest = replaced(with_whole_objects(checkpoint, gathering.collector(mesh)), share.set_aside)
        _check_labels(share.labels, mesh.model)
        if mesh.world.rank == 0:
            share.add_rest(rest)
    _write(share, path, mesh, storage_options)


def _write(share: _Share, path: Any, mesh: Mesh | None, storage_options: dict | None) -> None:
    def from_all(value: Any) -> list[Any]:
        return [value] if mesh is None else mesh.world.gather_objects(value, "saving a sharded checkpoint")

    rank = 0 if mesh is None else mesh.world.rank
    subfolder = from_all(f"data-{secrets.token_hex(4)}")[0]
    _, metadata = create_default_global_save_plan(from_all(planner.SavePlan(share.items)))
    with single.failing_together(mesh, path):
        files, place = fsspec.core.url_to_fs(str(path), **(storage_options or {}))
        is_link = rank == 0 and storage.is_link(files, place)
        if rank == 0 and not is_link and storage.kind(files, place) == "file":
            raise FileExistsError("it is a file, and a sharded checkpoint is a folder; choose another name")
    # What a link leads to is another checkpoint. So the folder is written beside the link, and then takes its place.
    root = storage.draft_folder_of(place) if from_all(is_link)[0] else place
    try:
        with single.failing_together(mesh, path):
            mine = parts.write(files, root, f"{subfolder}/__{rank}_0.distcp", share.entries) if share.entries else {}
        written = {key: entry for each in from_all(mine) for key, entry in each.items()}
    except BaseException:
        if rank == 0:
            _abandon(files, root, subfolder)
        raise
    # From here on a failure removes nothing, since a call that raised may still have replaced the index.
    with single.failing_together(mesh, path):
        if rank == 0:
            _commit(files, root, subfolder, metadata, written)
        if is_link:
            storage.replace_link(place, root)
    if rank == 0:
        _remove_older_data(files, place, subfolder)


def _check_labels(labels: dict[str, str], replica: Group) -> None:
    """Collective. The slices under one key must be of one tensor."""
    first, *others = replica.gather_objects(labels, "comparing the checkpoints")
    differing = {key for theirs in others for key, _ in first.items() ^ theirs.items()}
    if differing:
        raise ValueError(
            f"The ranks have slices of different tensors at {min(differing)} of the checkpoint, so it is not written. "
            "Keep lists of sharded tensors in the same order on all ranks: sort any set that they are made from."
        )


def _abandon(files: Any, root: str, subfolder: str) -> None:
    storage.discard(files, f"{root}/{subfolder}")
    if storage.is_disk(files):
        with suppress(OSError):  # it is not empty if it holds an earlier checkpoint
            os.rmdir(root)


def _commit(files: Any, root: str, subfolder: str, metadata: Any, written: parts.Written) -> None:
    metadata.storage_data = {key: place for key, (place, _) in written.items()}
    metadata.checksums = {key: checksum for key, (_, checksum) in written.items()}
    metadata.version = CURRENT_DCP_VERSION
    files.invalidate_cache()
    for name, size in parts.sizes(metadata.storage_data).items():
        if storage.kind(files, f"{root}/{name}") is None:
            raise OSError("rank 0 cannot see the other ranks' files; a sharded checkpoint needs storage that all share")
        if files.info(f"{root}/{name}")["size"] != size:
            raise OSError(f"{name} did not arrive whole")
    storage.sync_folder(files, f"{root}/{subfolder}")
    content = index.encode(metadata)
    with storage.replacing(files, f"{root}/{index.NAME}") as file:
        file.write(content)
    if files.cat_file(f"{root}/{index.NAME}") != content:
        raise OSError(f"the file system did not replace {index.NAME}")
    storage.sync_folder(files, os.path.dirname(root))


def _remove_older_data(files: Any, root: str, current: str) -> None:
    with suppress(Exception):  # the checkpoint is whole, and the next save tries again
        for name in storage.names_in(files, root):
            if is_data(name) and name != current:
                storage.discard(files, f"{root}/{name}")


def remove(path: Any) -> None:
    """The index goes first, so that a folder that is half removed does not pass for a checkpoint."""
    files, root = fsspec.core.url_to_fs(str(path))
    if not files.info(root).get("islink"):
        with suppress(FileNotFoundError):
            files.rm_file(f"{root}/{index.NAME}")
    files.rm(root, recursive=True)


def verify(path: Any, ranks: Group) -> None:
    """Collective. Each rank checks a share of the files, on the same mesh its own. All raise if one is damaged."""
    problem = None
    try:
        reader = parts.Reader(path)
        places = reader.index.storage_data
        mine = sorted(parts.sizes(places), key=lambda name: (len(name), name))[ranks.rank :: ranks.size]
        for key in [key for key, place in places.items() if place.relative_path in mine]:
            with reader.checked(key):
                pass
    except (OSError, RuntimeError) as error:
        problem = error
    for found in ranks.gather_objects(problem, "checking a sharded checkpoint"):
        if found is not None:
            raise problem or found


def _read(reader: parts.Reader, key: str, part: Shard | None) -> Tensor:
    """A whole tensor, or this rank's `part` from the chunks that have some of it."""
    described = reader.index.state_dict_metadata[key]
    if len(described.chunks) == 1 and part is None:
        return reader.load(MetadataIndex(key, described.chunks[0].offsets))
    shape = described.size if part is None else part.shape_of(described.size, part.group.rank)
    value = torch.empty(shape, dtype=described.properties.dtype, device="cpu")
    for chunk in described.chunks:
        block = [slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes)]
        within = None
        if part is not None:
            (group, axis, cut), span = part, block[part.axis]
            block[axis] = slice(cut.position(span.start, group.rank), cut.position(span.stop, group.rank))
            within = Shard(group, axis, cuts.between(cut, span.start, span.stop))
        if (target := value[tuple(block)]).numel():
            found = reader.load(MetadataIndex(key, chunk.offsets))
            target.copy_(found if within is None else within.take(found))
    return value


def load(path: Any, weights_only: bool | None, lazy: bool) -> dict[str, Any]:
    """The ordinary checkpoint. With `lazy`, large tensors are read, and checked, when they are used."""
    reader = parts.Reader(path)
    tensors = reader.index.state_dict_metadata

    def bring_back(tensor: Tensor, place: Path) -> Tensor:
        if not tensor.is_meta or _key(place) not in tensors:
            return tensor
        later = partial(_read, reader, _key(place))
        return lazy_tensor(path, later, tensor) if lazy and tensor.nbytes >= single.LAZY_BYTES else later(None)

    if _REST not in tensors:
        raise ValueError(f"{path} was not written by lightning_mp. Convert it with the tool that wrote it.")
    try:
        saved = reader.load(MetadataIndex(_REST), weights_only)
    except pickle.UnpicklingError as error:
        raise pickle.UnpicklingError(f"Cannot load {path}. {error}") from None
    if saved["format_version"] > FORMAT_VERSION:
        raise ValueError(f"{path} has format version {saved['format_version']}. Upgrade lightning_mp to read it.")
    return replaced(saved["checkpoint"], bring_back)
