"""The sharded checkpoint: a folder in torch.distributed.checkpoint's format.

Tensors stand under their paths in an ordinary checkpoint, joined by dots, with their whole shapes. The entry
`lightning_mp` holds the format's version and the rest of the checkpoint, with a meta tensor in place of each of them.
Every save writes its data into a new subfolder and then replaces `.metadata`, so a save that stops changes nothing.
"""

import io
import pickle
import secrets
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import fsspec
import torch
from lightning.fabric.utilities.cloud_io import _is_dir
from torch import Tensor
from torch.distributed.checkpoint import planner
from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION, FileSystemWriter
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.utils import _create_file_view

from lightning_mp.checkpoint import single
from lightning_mp.checkpoint.walk import Path, replaced, with_whole_objects
from lightning_mp.comm.grid import Grid
from lightning_mp.tensor.sharded import ShardedTensor, stored, whole

FORMAT_VERSION = 1
_REST, _INDEX, _DATA = "lightning_mp", ".metadata", "data-"


def is_folder(path: Any) -> bool:
    if str(path).startswith(("http://", "https://")):
        return False
    files, name = fsspec.core.url_to_fs(str(path))
    return _is_dir(files, name, strict=True)


def _key(path: Path) -> str:
    return ".".join(map(str, path))


def _own_chunks(tensor: Tensor, grid: Grid | None) -> list[tuple[list[int], Tensor]]:
    """The offsets and values that this rank writes."""
    if not isinstance(tensor, ShardedTensor):
        tensor = whole(tensor, "a checkpoint").detach()
        return [([0] * tensor.ndim, tensor)] if grid is None or grid.world.rank == 0 else []
    group, axis, cut = tensor.sharding
    if grid is not None and group is grid.model and grid.data.rank > 0:
        return []
    ranges = cut.ranges[group.rank]
    parts = tensor.local.detach().split([stop - start for start, stop in ranges], axis) if ranges else ()
    return [([start * (d == axis) for d in range(tensor.ndim)], part) for (start, _), part in zip(ranges, parts)]


def save(checkpoint: dict[str, Any], path: Any, grid: Grid | None, storage_options: dict | None = None) -> None:
    """Collective. Each rank writes what it holds."""

    items, data = [], dict[Any, Any]()

    def set_aside(tensor: Tensor, place: Path) -> Tensor:
        listed = isinstance(tensor, ShardedTensor) or place[0] in ("state_dict", "optimizer_states")
        if not listed or tensor.layout != torch.strided or tensor.is_quantized or not tensor.numel():
            return tensor
        for offsets, part in _own_chunks(tensor, grid):
            index, chunk = MetadataIndex(_key(place), offsets), ChunkStorageMetadata(torch.Size(offsets), part.shape)
            described = planner.TensorWriteData(chunk, TensorProperties(tensor.dtype), tensor.shape)
            items.append(planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=described))
            data[index] = part
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    def from_all(value: Any) -> list[Any]:
        return [value] if grid is None else grid.world.gather_objects(value, "saving a sharded checkpoint")

    rest = replaced(checkpoint if grid is None else with_whole_objects(checkpoint, single.collector(grid)), set_aside)
    rank, subfolder = 0 if grid is None else grid.world.rank, from_all(_DATA + secrets.token_hex(4))[0]
    files, root = fsspec.core.url_to_fs(str(path), **(storage_options or {}))
    with single.failing_together(grid, path):
        if rank == 0:
            if files.isfile(root):
                raise FileExistsError("it is a file, and a sharded checkpoint is a folder; choose another name")
            items.append(planner.WriteItem(MetadataIndex(_REST), planner.WriteItemType.BYTE_IO))
            data[items[-1].index] = io.BytesIO()
            torch.save({"format_version": FORMAT_VERSION, "checkpoint": rest}, data[items[-1].index])
    target = f"{str(path).rstrip('/')}/{subfolder}"
    local = single.is_local(path)
    writer = (
        FileSystemWriter(f"{root}/{subfolder}")
        if local
        else FsspecWriter(target, sync_files=False, **(storage_options or {}))
    )
    plans, index = create_default_global_save_plan(from_all(planner.SavePlan(items)))
    try:
        with single.failing_together(grid, path):
            files.makedirs(f"{root}/{subfolder}", exist_ok=True)
            plan = writer.prepare_local_plan(writer.prepare_global_plan(plans)[rank])
            source: Any = SimpleNamespace(resolve_data=lambda item: data[item.index])
            written = writer.write_data(plan, source).wait() if items else []
        results = [result for each in from_all(written) for result in each]
        with single.failing_together(grid, path):
            if rank == 0:
                _commit(files, root, subfolder, index, results, local)
    finally:
        if rank == 0:
            _remove_unused(files, root)


def _commit(files: Any, root: str, subfolder: str, index: Any, results: list, local: bool) -> None:

    places = {
        r.index: replace(r.storage_data, relative_path=f"{subfolder}/{r.storage_data.relative_path}") for r in results
    }
    index.storage_data, index.version = places, CURRENT_DCP_VERSION
    files.invalidate_cache()
    if not all(files.exists(f"{root}/{name}") for name in {place.relative_path for place in places.values()}):
        raise OSError("rank 0 cannot see the other ranks' files; a sharded checkpoint needs storage that all share")
    if local:
        with single.replacing(single.local_path(f"{root}/{_INDEX}")) as file:
            pickle.dump(index, file)
    else:
        files.pipe_file(f"{root}/{_INDEX}", pickle.dumps(index))


def _remove_unused(files: Any, root: str) -> None:
    try:
        places = _read_index(files, root).storage_data.values() if files.exists(f"{root}/{_INDEX}") else ()
        used = {place.relative_path.partition("/")[0] for place in places}
        for entry in files.ls(root, detail=False):
            name = entry.rstrip("/").rpartition("/")[2]
            if name.startswith(_DATA) and len(name) == len(_DATA) + 8 and name not in used:
                files.rm(entry, recursive=True)
    except (OSError, EOFError, pickle.UnpicklingError):  # the next save tries again
        pass


class _IndexUnpickler(pickle.Unpickler):
    """The index is a pickle, which may name torch's classes for it and nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        known = {
            "torch": name == "Size" or isinstance(vars(torch).get(name), torch.dtype),
            "torch.serialization": name == "_get_layout",
            "torch.distributed.checkpoint.filesystem": name == "_StorageInfo",
            "torch.distributed.checkpoint.metadata": name.endswith(
                ("Metadata", "MetadataIndex", "Properties", "Meta", "ENCODING")
            ),
        }
        if not known.get(module) or "." in name:
            raise pickle.UnpicklingError(f"Its {_INDEX} refers to {module}.{name}, which no checkpoint does.")
        return super().find_class(module, name)


def _read_index(files: Any, root: str) -> Any:
    return _IndexUnpickler(io.BytesIO(files.cat_file(f"{root}/{_INDEX}"))).load()


def load(path: Any, weights_only: bool | None, lazy: bool) -> dict[str, Any]:
    """The ordinary checkpoint. With `lazy`, large tensors are read when they are used."""
    files, root = fsspec.core.url_to_fs(str(path))
    if not files.exists(f"{root}/{_INDEX}"):
        raise FileNotFoundError(
            f"{path} is a folder without {_INDEX}: no checkpoint, or one whose save did not finish."
        )

    def entry(key: Any, weights_only: bool | None = True) -> Any:
        place = index.storage_data[key]
        with single.naming_the_file(path), files.open(f"{root}/{place.relative_path}", "rb") as file:
            view: Any = _create_file_view(file, place.offset, place.length)
            return torch.load(view, "cpu", weights_only=weights_only)

    def read(key: str) -> Tensor:
        described = index.state_dict_metadata[key]
        if len(described.chunks) == 1:
            return entry(MetadataIndex(key, described.chunks[0].offsets))
        value = torch.empty(described.size, dtype=described.properties.dtype, device="cpu")
        for chunk in described.chunks:
            value[tuple(slice(o, o + n) for o, n in zip(chunk.offsets, chunk.sizes))] = entry(
                MetadataIndex(key, chunk.offsets)
            )
        return value

    def bring_back(tensor: Tensor, place: Path) -> Tensor:
        if not tensor.is_meta or _key(place) not in index.state_dict_metadata:
            return tensor
        reader = partial(read, _key(place))
        return stored(reader, tensor.shape, tensor.dtype) if lazy and tensor.nbytes >= single.LAZY_BYTES else reader()

    with single.naming_the_file(path):
        index, ends = _read_index(files, root), dict[str, int]()
        for place in index.storage_data.values():
            ends[place.relative_path] = max(ends.get(place.relative_path, 0), place.offset + place.length)
        for name, end in ends.items():
            if not files.exists(f"{root}/{name}") or files.size(f"{root}/{name}") < end:
                raise EOFError(f"{name} is missing or too short")
    if _REST not in index.state_dict_metadata:
        raise ValueError(f"{path} was not written by lightning_mp. Convert it with the tool that wrote it.")
    saved = entry(MetadataIndex(_REST), weights_only)
    if saved["format_version"] > FORMAT_VERSION:
        raise ValueError(f"{path} has format version {saved['format_version']}. Upgrade lightning_mp to read it.")
    return replaced(saved["checkpoint"], bring_back)
