"""Opens a file or folder of weights, in any format, as a dict of lazy tensors."""

import json
import os
import re
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from lightning_mp._compat.modules import EXTRA_STATE
from lightning_mp.checkpoint import errors, folder, single
from lightning_mp.checkpoint.lazy import lazy_tensor
from lightning_mp.checkpoint.walk import replaced
from lightning_mp.init.edit_log import Lazy
from lightning_mp.tensor.placement import Shard
from lightning_mp.tensor.sharded import LazyTensor, full_tensor, own_part

# The file names in the order in which `from_pretrained` looks for them. `{}` stands for a variant, such as ".fp16".
_NAMES = (
    "model{}.safetensors",
    "model.safetensors.index{}.json",
    "pytorch_model{}.bin",
    "pytorch_model.bin.index{}.json",
)


class Source:
    """A file or folder of weights. It pickles as its path, so a spawned process opens it again."""

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = str(single.local_path(path).absolute()) if single.is_local(path) else str(path)

    def __reduce__(self) -> tuple:
        return Source, (self.path,)

    @cached_property
    def _entries(self) -> dict[str, Any]:
        return _open(self.path)

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in self._entries.items() if is_weight(name, value)}

    def extra_states(self) -> dict[str, Any]:
        found = {name: value for name, value in self._entries.items() if _is_extra_state(name)}
        return replaced(found, lambda tensor, _: _read(tensor))

    def config(self, name: str) -> dict[str, Any]:
        """Returns the JSON file `name` beside the weights, or an empty dict if there is none."""
        path = Path(self.path)
        return _read_json((path if path.is_dir() else path.parent) / name) if single.is_local(self.path) else {}


@dataclass(frozen=True)
class Value(Lazy):
    """A tensor that will be read or computed from the `keys` of a source. Unlike a lazy tensor, it pickles unread."""

    source: Source
    keys: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype


class Saved(Value):
    """A value that the source holds under one key, and that needs no conversion."""

    @classmethod
    def of(cls, source: Source, key: str) -> Self:
        return cls(source, (key,), tuple(source.tensors[key].shape), source.tensors[key].dtype)

    def read(self) -> Tensor:
        return _read(self.source.tensors[self.keys[0]])

    def read_part(self, part: Shard) -> Tensor:
        return own_part(self.source.tensors[self.keys[0]], part)


def _read(tensor: Tensor) -> Tensor:
    return full_tensor(tensor) if isinstance(tensor, LazyTensor) else tensor.detach().clone()


def _is_extra_state(name: Any) -> bool:
    return str(name).rpartition(".")[2] == EXTRA_STATE


def is_weight(name: str, value: Any) -> bool:
    """Returns whether an entry of a state dict is a parameter or buffer, and not a layer's extra state."""
    return isinstance(value, Tensor) and not _is_extra_state(name)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_text("utf-8-sig")) if path.is_file() else {}
    except ValueError as error:
        raise ValueError(f"{path} is truncated, damaged or not a JSON file ({error}).") from None


def _open(path: str) -> dict[str, Any]:
    if not single.is_local(path):
        if not folder.is_folder(path):
            raise ValueError(
                f"{path} is remote, and only a sharded checkpoint can be read lazily from a URL. Download it."
            )
    elif not Path(path).exists():
        raise FileNotFoundError(f"{path} does not exist. For a model on a hub, download it and pass its folder.")
    elif files := _files_in(Path(path)):
        return {name: tensor for file in files for name, tensor in _open_file(file).items()}
    return folder.load(path, weights_only=True, lazy=True)["state_dict"]


def _files_in(path: Path) -> list[Path]:
    """Returns the files of weights that a file, a JSON index or a folder stands for."""
    if path.is_dir():
        return [file for chosen in _choose(path) for file in _files_in(chosen)]
    if path.suffix != ".json":
        return [path]
    if "weight_map" not in (index := _read_json(path)):
        raise ValueError(f"{path} is not an index of weights. Pass the folder that contains it.")
    files = [path.parent / name for name in sorted(set(index["weight_map"].values()))]
    if missing := [file.name for file in files if not file.is_file()]:
        raise FileNotFoundError(f"{path} lists {', '.join(missing[:5])}, which its folder lacks. Download it again.")
    return files


def _choose(path: Path) -> list[Path]:
    """Returns the files or the index to read in a folder. A sharded checkpoint has none."""
    named = _read_json(path / "config.json").get("transformers_weights")
    for name in filter(None, (named, *(name.format("") for name in _NAMES))):
        if (path / name).is_file():
            return [path / name]
    variants = [file for name in _NAMES for file in sorted(path.glob(name.format(".*")))]
    variants = [file for file in variants if not re.search(r"-\d+-of-\d+", file.name)]  # An index lists those.
    if found := variants or sorted(path.glob("*.safetensors.index.json")):
        if len(found) > 1:
            raise ValueError(f"{path} holds {', '.join(file.name for file in found)}. Pass the one that you mean.")
        return found
    files = sorted(path.glob("*.safetensors"))
    seen: dict[str, Path] = {}
    for file in files:
        for name in _open_file(file):
            if seen.setdefault(name, file) != file:
                raise ValueError(f"{seen[name]} and {file.name} both hold {name}. Pass the file that you mean.")
    return files


def _open_file(path: Path) -> dict[str, Any]:
    if path.suffix == ".safetensors":
        return _open_safetensors(path)
    with errors.reading_file(path):
        saved = single.load_lazily(path, weights_only=True)
    if not isinstance(saved, dict):
        raise ValueError(f"{path} holds a {type(saved).__name__}, not a dictionary of weights.")
    return saved.get("state_dict", saved)


def _open_safetensors(path: Path) -> dict[str, Tensor]:
    try:
        from safetensors import SafetensorError, safe_open
    except ImportError:
        raise ImportError(f"Reading {path} needs the safetensors package: pip install safetensors") from None

    def read(name: str) -> Tensor:
        with safe_open(path, "pt") as file:  # Reopen it, so that the mapped pages are freed with the tensor.
            return file.get_tensor(name)

    try:
        with safe_open(path, "pt") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            described = {name: (s.get_shape(), s[:0].dtype if s.get_shape() else None) for name, s in slices.items()}
    except SafetensorError as error:
        raise RuntimeError(f"{path} is truncated, damaged or not a safetensors file ({error}).") from None
    return {  # A scalar cannot be sliced to learn its dtype, and is read at once.
        name: lazy_tensor(partial(read, name), shape, dtype) if dtype else read(name)
        for name, (shape, dtype) in described.items()
    }
