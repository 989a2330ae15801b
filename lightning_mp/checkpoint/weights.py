"""Loads weights one tensor at a time, so that a sharded or meta-built module is never whole."""

import json
import os
from collections import Counter
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn

from lightning_mp.checkpoint import folder, single
from lightning_mp.layers.meta import has_meta
from lightning_mp.tensor.sharded import stored

_PENDING = "_lightning_mp_weights"
_PREFIX_DEPTH = 3


def load_weights(module: nn.Module, path: str | os.PathLike, strict: bool = True) -> None:
    """Load `module`'s weights from a Lightning checkpoint, a safetensors file, or a folder of safetensors files.

    Names and shapes are checked at once. A module on the meta device gets its values when a Trainer shards it. A prefix
    that all names have on one side only, such as "model.", is allowed for.
    With `strict`, no parameter may be missing.
    """
    found = _matched(module, str(path))
    tied = {id(value) for value, _ in found}
    missing = [name for name, parameter in module.named_parameters() if id(parameter) not in tied]
    if not found or (missing and strict):
        raise ValueError(
            f"{path} lacks {len(missing)} of the module's parameters: {', '.join(missing[:5])}. "
            "Check the path, or pass strict=False to initialise them in the usual way."
        )
    if has_meta(module):
        vars(module)[_PENDING] = (
            *vars(module).get(_PENDING, ()),
            os.path.abspath(path) if single.is_local(path) else path,
        )
        return
    with torch.no_grad():
        for target, source in found:
            target.copy_(source)


def pending_weights(root: nn.Module) -> list[tuple[Tensor, Tensor]]:
    """The tensors that `load_weights` has promised, each with its value in a file."""
    return [
        pair for module in root.modules() for path in vars(module).pop(_PENDING, ()) for pair in _matched(module, path)
    ]


def _matched(module: nn.Module, path: str) -> list[tuple[Tensor, Tensor]]:
    own = {name: value for name, value in module.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}
    saved = {name: value for name, value in _open(path).items() if isinstance(value, Tensor)}
    added, removed = _prefixes(own, saved, path)
    renamed = {added + name.removeprefix(removed): value for name, value in saved.items() if name.startswith(removed)}
    for name in own.keys() & renamed.keys():
        if own[name].shape != renamed[name].shape:
            shapes = tuple(renamed[name].shape), tuple(own[name].shape)
            raise ValueError(f"{path} does not match this module: {name} is {shapes[0]} there and {shapes[1]} here.")
    if unused := [name for name in renamed if name not in own]:
        rank_zero_warn(f"{len(unused)} tensors of {path} have no place in the module: {', '.join(unused[:5])}.")
    return [(value, renamed[name]) for name, value in own.items() if name in renamed]


def _prefixes(own: Collection[str], saved: Collection[str], path: str) -> tuple[str, str]:
    """What to add to the file's names and what to remove from them, one of which is empty."""
    counts: Counter[tuple[str, str]] = Counter({("", ""): sum(name in saved for name in own)})
    for longer, shorter in ((own, saved), (saved, own)):
        for name in longer:
            for end in [i + 1 for i, letter in enumerate(name) if letter == "."][:_PREFIX_DEPTH]:
                if name[end:] in shorter:
                    counts[(name[:end], "") if longer is own else ("", name[:end])] += 1
    (best, most), *others = counts.most_common(2)
    if most and best != ("", "") and others and others[0][1] == most:
        options = "".join(best), "".join(others[0][0])
        raise ValueError(
            f"{path} fits under both {options[0]!r} and {options[1]!r}. Pass the submodule that it is for."
        )
    return best


def _open(path: str) -> Mapping[str, Any]:
    local = single.local_path(path) if single.is_local(path) else None
    if local is not None and not local.exists():
        raise FileNotFoundError(f"{path} does not exist. For a model on a hub, download it and pass its folder.")
    if local is not None and (files := _safetensors_in(local)):
        return {name: tensor for file in files for name, tensor in _open_safetensors(file).items()}
    if folder.is_folder(path):
        return folder.load(path, weights_only=True, lazy=True)["state_dict"]
    if local is None:
        raise ValueError(
            f"{path} is remote, and only a sharded checkpoint can be read in parts from there. Download it."
        )
    with single.naming_the_file(path):
        saved = single.load_lazily(path, weights_only=True)
    return saved.get("state_dict", saved)


def _safetensors_in(path: Path) -> list[Path]:
    if path.is_file():
        return [path] if path.suffix == ".safetensors" else []
    for index in path.glob("*.safetensors.index.json"):
        return [path / name for name in sorted(set(json.loads(index.read_text("utf-8-sig"))["weight_map"].values()))]
    return [path / "model.safetensors"] if (path / "model.safetensors").exists() else sorted(path.glob("*.safetensors"))


def _open_safetensors(path: Path) -> dict[str, Tensor]:
    try:
        from safetensors import SafetensorError, safe_open
    except ImportError:
        raise ImportError(f"Reading {path} needs the safetensors package: pip install safetensors") from None

    def read(name: str) -> Tensor:
        with safe_open(path, "pt") as file:  # opened anew, so that its pages go with the tensor
            return file.get_tensor(name)

    try:
        with safe_open(path, "pt") as file:
            parts = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            described = {name: (p.get_shape(), p[:0].dtype if p.get_shape() else None) for name, p in parts.items()}
    except SafetensorError as error:
        raise RuntimeError(f"{path} is truncated, damaged or no safetensors file ({error}).") from None
    return {
        name: stored(partial(read, name), shape, dtype) if dtype else read(name)
        for name, (shape, dtype) in described.items()
    }
