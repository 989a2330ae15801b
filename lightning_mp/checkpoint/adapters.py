"""Looks through PEFT's wrappers, so that a base model's weights find their parameters after `get_peft_model` too."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_mp._compat.modules import own_children
from lightning_mp.checkpoint.sources import is_weight
from lightning_mp.init.callers import IDENTITY

_INDEPENDENT_INITS = (True, False, "gaussian", "orthogonal", "eva")  # `init_lora_weights` that read no base weight


def base_tensors(root: nn.Module) -> dict[str, list[Tensor]]:
    """Returns the weights under their names before PEFT. PEFT copies some layers, so a name may have several."""
    paths = dict(_base_paths(root, "", ""))
    modules = dict(root.named_modules(remove_duplicate=False))
    found = defaultdict(list)
    for name, tensor in root.state_dict(keep_vars=True).items():
        path, _, attribute = name.rpartition(".")
        if is_weight(name, tensor) and path in paths:
            found[_join(paths[path], attribute)].append(tensor)
        elif is_weight(name, tensor) and path not in modules:  # A state dict hook has renamed it.
            found[name].append(tensor)
    return dict(found)


def base_modules(root: nn.Module) -> list[tuple[str, nn.Module]]:
    """Returns the modules under the names that they had before PEFT."""
    return [(base_path, root.get_submodule(path)) for path, base_path in _base_paths(root, "", "")]


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _base_paths(module: nn.Module, path: str, base_path: str) -> Iterator[tuple[str, str]]:
    """Yields the present and the earlier path of each module of the base model."""
    if wrapped := _wrapped_by(module):
        for name, inner in module.named_modules():
            if any(inner is each for each in wrapped):
                yield from _base_paths(inner, _join(path, name), base_path)
        return
    yield path, base_path
    for name, child in own_children(module).items():
        if child is not None:
            yield from _base_paths(child, _join(path, name), _join(base_path, name))


def _wrapped_by(module: nn.Module) -> list[nn.Module]:
    """Returns the base module inside a PEFT wrapper and its copies, or nothing for any other module."""
    if "peft" not in sys.modules:
        return []
    from peft import PeftMixedModel, PeftModel
    from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper, ModulesToSaveWrapper

    if isinstance(module, PeftModel | PeftMixedModel):
        return [module.base_model]
    if isinstance(module, BaseTuner):
        return [module.model]
    if isinstance(module, ModulesToSaveWrapper):
        return [module.original_module, *module.modules_to_save.values()]
    if isinstance(module, AuxiliaryTrainingWrapper):
        return [module.original_module]
    if isinstance(module, BaseTunerLayer):
        base = module.get_base_layer()
        return [each for each in module.modules() if each is base or _is_copy(each, base)]
    return []


def _is_copy(module: nn.Module, base: nn.Module) -> bool:
    """Returns whether `module` is a deep copy of `base`, and not an adapter's layer of the same class and shapes."""
    ours, theirs = list(module.parameters()), list(base.parameters())
    if type(module) is not type(base) or not ours or [p.shape for p in ours] != [p.shape for p in theirs]:
        return False
    if any(parameter.is_meta for parameter in (*ours, *theirs)):
        return IDENTITY in vars(base) and vars(module).get(IDENTITY) == vars(base)[IDENTITY]
    return all(torch.equal(mine.to(other.dtype), other) for mine, other in zip(ours, theirs))


def replicates_layers(root: nn.Module) -> bool:
    """Returns whether PEFT has replicated layers, which gives them other numbers than in the base model's files."""
    return any(getattr(config, "layer_replication", None) for config in _configs(root))


def _configs(root: nn.Module) -> list[Any]:
    return [config for module in root.modules() for config in vars(module).get("peft_config", {}).values()]


def setting_that_reads_base(root: nn.Module) -> str | None:
    """Returns a PEFT setting that has initialised an adapter from the base model's weights, if there is one."""
    for config in _configs(root):
        if getattr(config, "init_lora_weights", True) not in _INDEPENDENT_INITS:
            return f"init_lora_weights={config.init_lora_weights!r}"
        for setting in ("use_dora", "trainable_token_indices"):
            if getattr(config, setting, None):
                return setting
    return None
