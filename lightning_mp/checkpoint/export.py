"""Saves a module's weights as safetensors, one tensor at a time, so that no rank ever holds the model."""

import json
import os
import re
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import fsspec
import torch
from torch import Tensor, nn

from lightning_mp._compat.notices import rank_zero_warn, some
from lightning_mp.checkpoint import lazy, pretrained, single, storage
from lightning_mp.checkpoint.gathering import stopping_all_ranks, takes_part
from lightning_mp.checkpoint.sources import is_weight
from lightning_mp.comm.once import once_among_callers
from lightning_mp.tensor import heap
from lightning_mp.tensor.redistribute import gather
from lightning_mp.tensor.sharded import ShardedTensor, full_tensor, local_tensor

_FILE = "model.safetensors"
_OTHER_WEIGHTS = re.compile(r"model\.safetensors\.index\.json|pytorch_model\.bin(\.index\.json)?|adapter_config\.json")


def save_weights(module: nn.Module, folder: str | os.PathLike) -> None:
    """Write `module`'s weights to `folder`/model.safetensors, for `load_weights` or `from_pretrained`.

    If all its parameters are in one transformers model, they get that model's names, and its config is written too.
    Call it on all ranks. One rank may call it alone during a Trainer call, or if nothing is sharded. An earlier file
    stays until the new one is whole.
    """
    model = pretrained.only_model_in(module)
    tensors = _tensors_of(model or module, pretrained.tied_names(model) if model else ())
    write = partial(_write, os.fspath(folder), tensors, model)
    sharded = next((tensor for tensor in tensors.values() if isinstance(tensor, ShardedTensor)), None)
    if sharded is None:
        with single.failing_together(None, folder):
            files, path = fsspec.core.url_to_fs(f"{os.fspath(folder)}/{_FILE}")
            work = partial(write, map(full_tensor, tensors.values()))
            once_among_callers(work, lambda: storage.kind(files, path) is not None, f"saving {os.fspath(folder)}")
        return
    context = sharded.context
    if context.undecided is not None and not context.undecided.decide(
        lambda: context.solo is None, "save_weights", sharded
    ):
        with context.undecided.solo():
            write(map(full_tensor, tensors.values()))
        return
    mesh = sharded.sharding.group.of_mesh.mesh()
    with single.failing_together(mesh, folder):
        own = (each for each in tensors.values() if not isinstance(each, ShardedTensor) or takes_part(each, mesh))
        values: Iterator[Any] = map(_on_first_rank, own)
        try:
            if mesh.world.rank == 0:
                write(values)
        finally:  # the other ranks send all their slices, even if the disk is full
            if not mesh.health.broken:
                deque(values, maxlen=0)


def _on_first_rank(tensor: Tensor) -> Tensor | None:
    if not isinstance(tensor, ShardedTensor):
        return full_tensor(tensor)
    with stopping_all_ranks(tensor.sharding.group.health):
        return gather(local_tensor(tensor), tensor.sharding, f"saving {tensor.label}")


def _tensors_of(module: nn.Module, tied: Any) -> dict[str, Tensor]:
    """In the order of the file, which keeps each aligned. Of tied ones it has one, and none that is named in `tied`."""
    state = module.state_dict(keep_vars=True)
    if others := [name for name, value in state.items() if not is_weight(name, value)]:
        rank_zero_warn(f"{some(others)} cannot be stored in safetensors, and is left out. A checkpoint would hold it.")
    names: dict[int, str] = {}
    for name in sorted(state.keys() - others, key=lambda name: (name in tied, name)):
        names.setdefault(id(state[name]), name)
        if state[name].is_meta:
            raise ValueError(f"{name} is on the meta device, so it has no values. It gets them in a Trainer call.")
    return {name: state[name].detach() for name in sorted(names.values(), key=lambda n: (-state[n].itemsize, n))}


def _write(folder: str, tensors: dict[str, Tensor], model: Any, values: Iterator[Tensor]) -> None:
    """safetensors' own writer needs all the tensors at once. The format is a header, and then their bytes."""
    header, settings = _header(tensors), {} if model is None else pretrained.settings_of(model)
    files, root = fsspec.core.url_to_fs(folder)
    _check_folder(files, root, replaces_config=model is not None)
    lazy.rescue(f"{folder}/{_FILE}")
    with ExitStack() as stack:  # no file is replaced until all are written
        for name, text in settings.items():
            file = stack.enter_context(storage.replacing(files, f"{root}/{name}"))
            file.write(text.encode())
            file.flush()
        file = stack.enter_context(storage.replacing(files, f"{root}/{_FILE}"))
        file.write(len(header).to_bytes(8, "little") + header)
        for value in values:
            file.write(value.cpu().resolve_conj().contiguous().view(-1).view(torch.uint8).numpy().data)
            del value
            heap.release()


def _check_folder(files: Any, root: str, replaces_config: bool) -> None:
    """An export replaces the files of the same names that an earlier export has, and leaves all others."""
    files.invalidate_cache()
    names = storage.names_in(files, root) if storage.kind(files, root) == "directory" else []
    if "config.json" in names:
        keys: set[str] = set()
        with suppress(ValueError, TypeError):
            keys = set(json.loads(files.cat_file(f"{root}/config.json")))
        if replaces_config and keys.isdisjoint(("model_type", "transformers_version")):
            raise FileExistsError("its config.json is not that of a transformers model; choose another folder")
        if not replaces_config and "transformers_weights" in keys:
            raise FileExistsError(f"its config.json names other weights than {_FILE}; choose another folder")
    if others := sorted(filter(_OTHER_WEIGHTS.fullmatch, names)):
        rank_zero_warn(
            f"{root} also holds {some(others)} of another export, which stays. A program may read that in place of the "
            f"new {_FILE}, so remove it and its weights once you no longer need them."
        )


def _header(tensors: dict[str, Tensor]) -> bytes:
    try:
        from safetensors.torch import save
    except ImportError:
        raise ImportError("`save_weights` needs the safetensors package: pip install safetensors") from None
    empty = save({name: torch.empty(0, dtype=tensor.dtype, device="cpu") for name, tensor in tensors.items()})
    entries, end = json.loads(empty[8:]), 0  # with the format's own names for the dtypes
    for name, tensor in tensors.items():
        start, end = end, end + tensor.nbytes
        entries[name] |= {"shape": list(tensor.shape), "data_offsets": [start, end]}
    header = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
    return header + b" " * (-len(header) % 8)
