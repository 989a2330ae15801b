"""Reads a source as `from_pretrained` would, with transformers' own rules for renaming, merging and splitting keys."""

import copy
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_mp.checkpoint.sources import Saved, Source, Value


def models_in(module: nn.Module) -> Iterator[Any]:
    """Yields the outermost transformers models. There are none unless the user has imported that package."""
    library = sys.modules.get("transformers.modeling_utils")
    if library is not None and isinstance(module, library.PreTrainedModel):
        yield module
    elif library is not None:
        for child in module.children():
            yield from models_in(child)


def only_model_in(module: nn.Module) -> Any:
    """Returns the transformers model that has all the module's parameters, if there is one and it has no adapters."""
    model = next(models_in(module), None)
    if model is None or hasattr(model, "peft_config"):
        return None
    return model if set(map(id, model.parameters())) == set(map(id, module.parameters())) else None


def tied_names(model: Any) -> Collection[str]:
    """Returns the names that `from_pretrained` fills by tying them to another weight."""
    return set(getattr(model, "all_tied_weights_keys", None) or ())


def config_files(model: Any) -> dict[str, str]:
    """Returns the text of each file that `save_pretrained` would put beside the weights."""
    config = copy.deepcopy(model.config)
    config.dtype, config.architectures = model.dtype, [type(model).__name__]
    vars(config).pop("transformers_weights", None)  # It names the file that the model was loaded from.
    files = {"config.json": config.to_json_string()}
    if model.can_generate():
        files["generation_config.json"] = model.generation_config.to_json_string()
    return files


@dataclass
class _ModelPlaceholder:
    """A placeholder for the model, of which a conversion needs only the config and parameters' shapes and dtypes."""

    config: Any
    tensors: dict[str, tuple[torch.Size, torch.dtype]]

    def get_parameter(self, name: str) -> Tensor:
        shape, dtype = self.tensors[name]
        return torch.empty(shape, dtype=dtype, device="meta")


@dataclass
class _Conversion:
    """One of transformers' `WeightConverter`s, and its inputs, each with the pattern that it matched."""

    converter: Any
    name: str
    model: _ModelPlaceholder
    inputs: list[tuple[str, Saved]]

    def run(self, read: Callable[[Saved], Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for pattern, saved in self.inputs:
            converter.add_tensor(self.name, saved.keys[0], pattern, partial(read, saved))
        results = converter.convert(self.name, model=self.model, config=self.model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}


@dataclass(frozen=True)
class _Converted(Value):
    """One output of a conversion, such as the stacked weights of all experts."""

    conversion: _Conversion
    name: str

    def read(self) -> Tensor:
        with torch.device("cpu"):
            return self.conversion.run(Saved.read)[self.name]


def converted(model: Any, own: dict[str, Tensor], source: Source) -> dict[str, Value]:
    """Returns the source's tensors under the names that `model` has for them. `own` is its state dict."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    placeholder = _ModelPlaceholder(model.config, {name: (tensor.shape, tensor.dtype) for name, tensor in own.items()})

    values: dict[str, Value] = {}
    conversions: dict[str, _Conversion] = {}
    for key in sorted(source.tensors, key=dot_natural_key):  # Experts are stacked in this order.
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, own)
        if name not in own and key in own:
            name, pattern = key, None
        if pattern is None or name not in own:
            values[name] = Saved.of(source, key)
        else:
            conversion = conversions.setdefault(name, _Conversion(by_pattern[pattern], name, placeholder, []))
            conversion.inputs.append((pattern, Saved.of(source, key)))
    for first, conversion in conversions.items():
        keys = tuple(saved.keys[0] for _, saved in conversion.inputs)
        try:
            outputs = conversion.run(lambda saved: torch.empty(saved.shape, dtype=saved.dtype, device="meta"))
        except Exception as error:
            raise ValueError(f"{source.path} does not match this module: {first} cannot be made ({error}).") from error
        for name, output in outputs.items():
            values[name] = _Converted(source, keys, tuple(output.shape), output.dtype, conversion, name)
    return values


def mark_initialised(module: nn.Module) -> None:
    """Keeps a later `init_weights()` or `post_init()` from overwriting the layers, as `from_pretrained` does."""
    for model in models_in(module):
        for layer in model.modules():
            layer._is_hf_initialized = True


def worth_reporting(model: Any, missing: Collection[str], unused: Collection[str]) -> tuple[set[str], set[str]]:
    """Returns the missing and the unused names, without those that the model's class declares harmless."""
    report = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(unused))
    model._adjust_missing_and_unexpected_keys(report)
    return report.missing_keys, report.unexpected_keys
