"""Looks through PEFT's wrappers, so that a base model's weights find their parameters after `get_peft_model` too."""

import sys
from collections import defaultdict
from collections.abc import Iterator

from torch import Tensor, nn

_BLIND = (True, False, "gaussian", "orthogonal", "eva")  # values of `init_lora_weights` that read no base weight


def base_tensors(root: nn.Module) -> dict[str, list[Tensor]]:
    """The state dict as it was before PEFT. `modules_to_save` makes copies, so a name may have several tensors."""
    paths = dict(_base_paths(root, "", ""))
    everything = dict(root.named_modules(remove_duplicate=False))
    found = defaultdict(list)
    for name, tensor in root.state_dict(keep_vars=True).items():
        path, _, attribute = name.rpartition(".")
        if isinstance(tensor, Tensor) and path in paths:
            found[_join(paths[path], attribute)].append(tensor)
        elif isinstance(tensor, Tensor) and path not in everything:  # a hook of the state dict has named it
            found[name].append(tensor)
    return dict(found)


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _base_paths(module: nn.Module, path: str, base_path: str) -> Iterator[tuple[str, str]]:
    if wrapped := _wrapped_by(module):
        for name, inner in module.named_modules():
            if any(inner is each for each in wrapped):
                yield from _base_paths(inner, _join(path, name), base_path)
        return
    yield path, base_path
    for name, child in module._modules.items():
        if child is not None:
            yield from _base_paths(child, _join(path, name), _join(base_path, name))


def _wrapped_by(module: nn.Module) -> list[nn.Module]:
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
    return [module.get_base_layer()] if isinstance(module, BaseTunerLayer) else []


def computed_from_the_base(root: nn.Module) -> str | None:
    """A setting by which an adapter was initialised from the weights that the base model had then."""
    for module in root.modules():
        for config in vars(module).get("peft_config", {}).values():
            if getattr(config, "init_lora_weights", True) not in _BLIND:
                return f"init_lora_weights={config.init_lora_weights!r}"
            for setting in ("use_dora", "trainable_token_indices"):
                if getattr(config, setting, None):
                    return setting
    return None
