"""Chooses the modules that are recomputed."""

from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn

from lightning_mp._compat.modules import COMPILED_PREFIX

_LISTS = (nn.ModuleList, nn.ModuleDict)  # they are never called


def repeated_blocks(root: nn.Module) -> list[nn.Module]:
    """Returns the outermost modules that have siblings of the same class, as a transformer's layers do."""
    kinds: dict[type, list[nn.Module]] = defaultdict(list)
    for child in root.children():
        kinds[type(child)].append(child)
    blocks: list[nn.Module] = []
    for siblings in kinds.values():
        composite = [each for each in siblings if _is_composite(each)]
        shapes = [tuple(() if nn.parameter.is_lazy(p) else p.shape for p in each.parameters()) for each in composite]
        if isinstance(root, (*_LISTS, nn.Sequential)) and len(set(shapes)) < len(shapes):
            blocks += composite
            continue
        for each in siblings:  # stages of other widths, or an encoder and a decoder, may have blocks inside
            blocks += repeated_blocks(each) or ([each] if len(composite) > 1 and each in composite else [])
    return blocks


def _is_composite(module: nn.Module) -> bool:
    """Returns whether the module has weights and submodules. Recomputing a single layer would save nothing."""
    has_weights = next(module.parameters(), None) is not None
    return has_weights and next(module.children(), None) is not None and not isinstance(module, _LISTS)


def named_blocks(root: nn.Module, globs: Sequence[str]) -> list[nn.Module]:
    """Returns the outermost modules whose names match a glob. A `*` matches dots too."""
    named = [(name.replace(COMPILED_PREFIX, ""), name, module) for name, module in root.named_modules() if name]
    found: dict[str, nn.Module] = {}
    for glob in globs:
        matches = {
            name: module
            for plain, name, module in named
            if (fnmatchcase(name, glob) or fnmatchcase(plain, glob)) and not isinstance(module, _LISTS)
        }
        if not matches:
            blocks = set(repeated_blocks(root))
            example = next((name for _, name, module in named if module in blocks), named[0][1] if named else "layer")
            raise ValueError(
                f"activation_checkpointing: {glob!r} matches no module that is called. Give globs of names from "
                f"`named_modules()`, such as {example!r}, or True."
            )
        found |= matches
    return [module for name, module in found.items() if not any(name.startswith(f"{each}.") for each in found)]
