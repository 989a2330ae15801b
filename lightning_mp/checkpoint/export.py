"""Saves a module's weights as safetensors, one tensor at a time, so that no rank holds the full model."""

import json
import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from fsspec import AbstractFileSystem
from torch import Tensor, nn

from lightning_mp._compat.notices import rank_zero_warn, some
from lightning_mp.checkpoint import errors, pretrained, storage
from lightning_mp.checkpoint.sources import is_weight
from lightning_mp.checkpoint.stream import TensorStream
from lightning_mp.comm.once import once_among_callers
from lightning_mp.tensor import heap
from lightning_mp.tensor.sharded import ShardedTensor, full_tensor

_FILE = "model.safetensors"
_OTHER_WEIGHTS = re.compile(r"model\.safetensors\.index\.json|pytorch_model\.bin(\.index\.json)?|adapter_config\.json")


def save_weights(module: nn.Module, folder: str | os.PathLike) -> None:
    """Writes `module`'s weights to `folder`/model.safetensors, for `load_weights` or `from_pretrained`.

    If all its parameters are in one transformers model, they get that model's names, and its config is written too.
    Call it on all ranks. During a Trainer call, or if nothing is sharded, it may also be called on one rank. An earlier
    file stays until the new one is complete.
    """
    folder, model = os.fspath(folder), pretrained.only_model_in(module)
    tensors = _tensors_to_save(model or module, pretrained.tied_names(model) if model else ())
    write, full_tensors = partial(_write, folder, tensors, model), map(full_tensor, tensors.values())
    sharded = next((tensor for tensor in tensors.values() if isinstance(tensor, ShardedTensor)), None)
    if sharded is None:
        with errors.writing(folder, None):
            fs, path = storage.resolve(f"{folder}/{_FILE}")
            once_among_callers(partial(write, full_tensors), lambda: bool(storage.kind(fs, path)), f"saving {folder}")
        return
    context = sharded.context

    def write_if_alone() -> bool:
        """Returns whether only this rank has called, and so has written. It fetches the tensors from the others."""
        if context.in_lockstep:
            return False
        write(full_tensors)
        return True

    if context.undecided is not None and context.undecided.decide(write_if_alone, "save_weights", sharded):
        return
    mesh = sharded.sharding.group.of_mesh.mesh()
    stream = TensorStream(mesh)
    requests = [stream.offer(tensor) for tensor in tensors.values()]
    with stream.writing(folder):
        if mesh.world.rank == 0:
            write(_requested(stream, requests))


def _requested(stream: TensorStream, requests: list[Callable[[], Tensor]]) -> Iterator[Tensor]:
    for request in requests:
        yield request()
    stream.finish()


def _tensors_to_save(module: nn.Module, tied_names: Collection[str]) -> dict[str, Tensor]:
    """Returns the weights with the widest dtype first, which keeps each aligned in the file.

    A tied weight appears once, under a name that is not in `tied_names` if it has one.
    """
    state = module.state_dict(keep_vars=True)
    if others := [name for name, value in state.items() if not is_weight(name, value)]:
        rank_zero_warn(f"{some(others)} cannot be stored in safetensors, and is left out. A checkpoint would hold it.")
    names: dict[int, str] = {}
    for name in sorted(state.keys() - others, key=lambda name: (name in tied_names, name)):
        names.setdefault(id(state[name]), name)
        if state[name].is_meta:
            raise ValueError(f"{name} is on the meta device, so it has no values. It gets them in a Trainer call.")
    return {name: state[name].detach() for name in sorted(names.values(), key=lambda n: (-state[n].itemsize, n))}


def _write(folder: str, tensors: dict[str, Tensor], model: Any, values: Iterator[Tensor]) -> None:
    """Writes the header and then each of `values`. The safetensors package would need all of them at once."""
    header, configs = _header(tensors), {} if model is None else pretrained.config_files(model)
    fs, root = storage.resolve(folder)
    _check_folder(fs, root, replaces_config=model is not None)
    with ExitStack() as stack:  # No file is replaced until all are written.
        for name, text in configs.items():
            file = stack.enter_context(storage.replacing(fs, f"{root}/{name}"))
            file.write(text.encode())
            file.flush()
        file = stack.enter_context(storage.replacing(fs, f"{root}/{_FILE}"))
        file.write(len(header).to_bytes(8, "little") + header)
        for value in values:
            file.write(value.cpu().resolve_conj().contiguous().view(-1).view(torch.uint8).numpy().data)
            del value
            heap.release()


def _check_folder(fs: AbstractFileSystem, root: str, replaces_config: bool) -> None:
    """Raises if the folder's config.json conflicts with this export, and warns of other weights that stay there."""
    fs.invalidate_cache()
    names = storage.names_in(fs, root) if storage.kind(fs, root) == "directory" else []
    if "config.json" in names:
        keys: set[str] = set()
        with suppress(ValueError, TypeError):
            keys = set(json.loads(fs.cat_file(f"{root}/config.json")))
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
    """Returns the file's JSON header. Saving empty tensors first gives us safetensors' names for the dtypes."""
    try:
        from safetensors.torch import save
    except ImportError:
        raise ImportError("`save_weights` needs the safetensors package: pip install safetensors") from None
    empty = save({name: torch.empty(0, dtype=tensor.dtype, device="cpu") for name, tensor in tensors.items()})
    entries, end = json.loads(empty[8:]), 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.nbytes
        entries[name] |= {"shape": list(tensor.shape), "data_offsets": [start, end]}
    header = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
    return header + b" " * (-len(header) % 8)
