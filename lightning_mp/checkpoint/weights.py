"""Loads weights one tensor at a time, so that no rank holds all of a module that is sharded or on the meta device."""

import os
import re
from collections.abc import Collection
from pathlib import Path

import torch
from torch import Tensor, nn

from lightning_mp._compat.notices import rank_zero_warn, some
from lightning_mp.checkpoint import adapters, pretrained
from lightning_mp.checkpoint.lazy import lazy_tensor
from lightning_mp.checkpoint.matching import Match, best_match, extra_state_keys
from lightning_mp.checkpoint.sources import Source
from lightning_mp.init import building
from lightning_mp.init import tensor as deferred
from lightning_mp.params import four_bit


def load_weights(module: nn.Module, path: str | os.PathLike, strict: bool = True) -> None:
    """Loads `module`'s weights from a Lightning checkpoint, a safetensors file, or a folder from `save_pretrained`.

    Names and shapes are checked at once. A module on the meta device gets its values when a Trainer shards it. A prefix
    that all names have on one side only, such as "model.", is allowed for, and so are PEFT's wrappers.
    With `strict`, no parameter may be missing, and no layer may have a tensor in the file that it lacks here.
    """
    source = Source(path)
    _reject_adapters_and_quantised(module, source)
    match = best_match(module, source)
    if not match.sees_adapters and adapters.replicates_layers(match.model or module):
        raise ValueError(
            f"With layer_replication the layers are not those of {path}. Call `load_weights` before `get_peft_model`."
        )
    _check_values(match, source)
    _check_names(module, match, source, strict)
    if not match.sees_adapters and (setting := adapters.setting_that_reads_base(match.model or module)):
        raise ValueError(
            f"With {setting} the adapters were computed from the weights that {path} would replace. Build the model "
            "in memory, and call `load_weights` before `get_peft_model`."
        )
    building.adopt(module)
    pretrained.mark_initialised(module)
    tensors = {name: tensor for name, tensor, _ in match.pairs.values()}
    for name, tensor, value in match.pairs.values():
        if four_bit.is_weight(tensor) and value.shape == four_bit.shape_of(tensor):
            four_bit.load(tensor, value.read)
        elif four_bit.SETTINGS in name:
            four_bit.load_settings(tensors[name.partition(four_bit.SETTINGS)[0]], value.read())
        elif tensor.is_meta:
            deferred.load_later(tensor, value)
        else:
            with torch.no_grad():
                tensor.copy_(lazy_tensor(value.read, value.shape, value.dtype, value.read_part))
    _load_extra_states(module, match, source)


def _load_extra_states(module: nn.Module, match: Match, source: Source) -> None:
    saved, layers = source.extra_states(), extra_state_keys(module, match, source)
    for key, layer in layers:
        if key in saved:
            layer.set_extra_state(saved[key])
    wanted = {key for key, _ in layers}
    if missing := sorted(wanted - saved.keys()):
        rank_zero_warn(f"{source.path} lacks {some(missing)}, so those layers keep their initial extra state.")
    if unused := sorted(saved.keys() - wanted):
        rank_zero_warn(f"The module has no place for {some(unused)} of {source.path}, so it is left out.")


def pending_weights(root: nn.Module) -> list[tuple[Tensor, Tensor]]:
    """Returns the meta tensors that `load_weights` will fill and that nothing has edited since, with lazy values."""
    values = ((tensor, deferred.value_in_file(tensor)) for tensor in (*root.parameters(), *root.buffers()))
    return [
        (tensor, lazy_tensor(value.read, tensor.shape, tensor.dtype, value.read_part))
        for tensor, value in values
        if value is not None
    ]


def _reject_adapters_and_quantised(module: nn.Module, source: Source) -> None:
    path = Path(source.path)
    if (path.is_dir() or path.stem == "adapter_model") and source.config("adapter_config.json"):
        raise ValueError(
            f"{path} holds a PEFT adapter. Load the base model's weights with `load_weights`, and then the adapter "
            "with `peft.PeftModel.from_pretrained(model, folder, is_trainable=True)`."
        )
    settings = source.config("config.json").get("quantization_config")
    if settings and not any(getattr(model, "hf_quantizer", None) for model in pretrained.models_in(module)):
        raise _quantised(
            source, f"its config.json has the quantization_config {settings.get('quant_method', settings)}"
        )


def _quantised(source: Source, sign: str) -> ValueError:
    return ValueError(
        f"{source.path} holds quantised weights ({sign}), which mean nothing without their scales. Use the model's "
        "unquantised release, or dequantise it with transformers and save that."
    )


def _check_values(match: Match, source: Source) -> None:
    """Raises for a wrong shape, or for narrow values beside unused tensors, which are probably their scales."""
    has_unused = any(name not in match.own for name in match.saved)
    for name, tensor, value in match.pairs.values():
        narrow = value.dtype.itemsize == 1 or not value.dtype.is_floating_point
        if four_bit.is_weight(tensor) and value.shape != four_bit.shape_of(tensor):
            _check_quantised_alike(name, match, source)
        if has_unused and narrow and tensor.is_floating_point() and value.dtype != tensor.dtype:
            raise _quantised(source, f"{value.keys[0]} is {value.dtype}")
        if value.shape not in (tensor.shape, four_bit.shape_of(tensor)) and four_bit.SETTINGS not in name:
            shapes = f"{value.shape} there and {tuple(tensor.shape)} here"
            raise ValueError(f"{source.path} does not match this module: {name} is {shapes}.")
    if match.model is not None:
        _check_ties(match, source)


def _check_quantised_alike(name: str, match: Match, source: Source) -> None:
    """Compares the names of what accompanies a 4-bit weight, which show its format and that of its scales."""
    saved, own = (sorted(key for key in keys if key.startswith(f"{name}.")) for keys in (match.saved, match.own))
    if saved != own:
        raise ValueError(
            f"{source.path} has {name} with {some(saved) if saved else 'no scales'}, and this module with "
            f"{some(own) if own else 'no scales yet'}. Give its 4-bit layers the file's `quant_type` and "
            "`compress_statistics`, and quantise them with `.to(device)` first. Or load unquantised weights."
        )


def _check_ties(match: Match, source: Source) -> None:
    """Raises if the source has different values for two names of one tied weight."""
    for name, (tensor, *_) in match.own.items():
        if name not in match.saved:
            continue
        own, chosen = match.saved[name], match.pairs[id(tensor)][2]
        if chosen is not own and not torch.equal(chosen.read(), own.read()):
            raise ValueError(
                f"{name} and {chosen.keys[0]} are tied in this module, but differ in {source.path}. Build the "
                "model with `tie_word_embeddings=False`."
            )


def _check_names(module: nn.Module, match: Match, source: Source, strict: bool) -> None:
    """Raises or warns about the tensors that only the module has, or only the source."""
    missing = {name for name, (tensor, *_) in match.own.items() if id(tensor) not in match.pairs}
    computed = {name for name, _ in (match.model or module).named_buffers(remove_duplicate=False)}
    unused = match.saved.keys() - match.own.keys() - computed
    if match.model is not None:
        missing, unused = pretrained.worth_reporting(match.model, missing, unused)
    lacking = {name: match.own[name][0] for name in match.own if name in missing}
    if match.model is not None:  # The tensors outside that transformers model are missing too.
        inside = {id(tensor) for tensor in match.model.state_dict(keep_vars=True).values()}
        lacking |= {name: t for name, (t, *_) in adapters.base_tensors(module).items() if id(t) not in inside}
    parameters = [name for name, tensor in lacking.items() if isinstance(tensor, nn.Parameter)]
    buffers = [name for name in lacking if name not in parameters]

    path, leftovers = source.path, f" It has these instead: {some(sorted(unused))}." if unused else ""
    if not match.pairs or (parameters and strict):
        raise ValueError(
            f"{path} lacks {len(parameters)} of the module's parameters: {some(parameters)}.{leftovers} Check the path "
            "and the module's configuration, or pass only the submodule that the weights are for."
        )
    if parameters and unused:
        rank_zero_warn(f"{some(parameters)} will start from random values, since {path} lacks them.{leftovers}")
    elif unused:
        _report_unused(unused, match.own.keys(), path, strict)
    if buffers:
        rank_zero_warn(f"{path} lacks the buffers {some(buffers)}, so they keep their initial values.")


def _report_unused(unused: Collection[str], own: Collection[str], path: str, strict: bool) -> None:
    """Tells unused tensors that change the result (a bias, more blocks) from harmless ones (another head)."""

    def without_numbers(name: str) -> str:
        return re.sub(r"\b\d+\b", "", name)

    kinds = set(map(without_numbers, own))
    of_layers = sorted(name for name in unused if re.sub(r"[^.]+$", "weight", name) in own)  # a bias or a scale
    of_more_blocks = sorted(name for name in unused if without_numbers(name) in kinds)
    if changing := of_layers or of_more_blocks:
        message = (
            f"The module has no place for {some(changing)} of {path}, so it would compute something else than the "
            "model that was saved. Build it with that model's configuration."
        )
        if strict and of_layers:
            raise ValueError(message)
        rank_zero_warn(message)
    else:
        rank_zero_warn(
            f"All parameters were loaded. {len(unused)} tensors of {path} belong to parts that the module does not "
            f"have, such as another task's head, and are left out: {some(sorted(unused))}."
        )
