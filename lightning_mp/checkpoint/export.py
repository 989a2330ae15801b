"""Saves a module's weights as safetensors, one tensor at a time, so that no rank ever holds the model."""

import json
import os
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import fsspec
import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_mp._compat.notices import rank_zero_warn, some
from lightning_mp.checkpoint import lazy, pretrained, single, storage
from lightning_mp.checkpoint.gathering import takes_part
from lightning_mp.checkpoint.sources import is_weight
from lightning_mp.tensor import heap
from lightning_mp.tensor.alone.fetch import send_slices
from lightning_mp.tensor.sharded import ShardedTensor, full_tensor, local_tensor

_FILE = "model.safetensors"


def save_weights(module: nn.Module, folder: str | os.PathLike) -> None:
    """Write `module`'s weights to `folder`/model.safetensors, for `load_weights` or `from_pretrained`.

    If all its parameters are in one transformers model, they get that model's names, and its config is written too.
    Call it on all ranks, or during a Trainer call on rank 0 alone. An earlier file stays until the new one is whole.
    """
    model = pretrained.only_model_in(module)
    tensors = _tensors_of(model or module, pretrained.tied_names(model) if model else ())
    write = partial(_write, os.fspath(folder), tensors, model)
    sharded = next((tensor for tensor in tensors.values() if isinstance(tensor, ShardedTensor)), None)
    if sharded is None:
        if not dist.is_initialized() or dist.get_rank() == 0:
            write(map(full_tensor, tensors.values()))
        return
    context = sharded.context
    if context.gate is not None and not context.gate.run(lambda: context.alone is None, "save_weights", sharded):
        with context.gate.alone():
            write(map(full_tensor, tensors.values()))
        return
    mesh = sharded.sharding.group.of_mesh.mesh()
    with single.failing_together(mesh, folder):
        own = (each for each in tensors.values() if not isinstance(each, ShardedTensor) or takes_part(each, mesh))
        _write_together(write if mesh.world.rank == 0 else None, map(_on_first_rank, own))


def _write_together(write: Callable | None, values: Iterator[Any]) -> None:
    try:
        if write is not None:
            write(values)
    finally:  # the other ranks send all their slices, even if the disk is full
        deque(values, maxlen=0)


def _on_first_rank(tensor: Tensor) -> Tensor | None:
    if not isinstance(tensor, ShardedTensor):
        return full_tensor(tensor)
    return send_slices(local_tensor(tensor), tensor.sharding, 0, None, f"saving {tensor.label}")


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
    header = _header(tensors)
    files, path = fsspec.core.url_to_fs(f"{folder}/{_FILE}")
    lazy.rescue(f"{folder}/{_FILE}")
    with storage.replacing(files, path) as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for value in values:
            file.write(value.cpu().resolve_conj().contiguous().view(-1).view(torch.uint8).numpy().data)
            del value
            heap.release()
    for name, text in ({} if model is None else pretrained.settings_of(model)).items():
        with storage.replacing(*fsspec.core.url_to_fs(f"{folder}/{name}")) as file:
            file.write(text.encode())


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
