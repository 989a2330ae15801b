"""Matches the names of a source's tensors to those of a module's, for `load_weights`."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightning_mp._compat.modules import EXTRA_STATE
from lightning_mp.checkpoint import adapters, pretrained
from lightning_mp.checkpoint.sources import Saved, Source, Value, is_weight

_PREFIX_DEPTH = 3


@dataclass
class Match:
    """One way to name the module's tensors (`own`) and the source's (`saved`), so that equal names belong together."""

    own: Mapping[str, list[Tensor]]
    saved: Mapping[str, Value]
    sees_adapters: bool = False  # whether `own` has PEFT's names, and not those of the base model
    model: Any = None  # the transformers model whose rules named the saved tensors
    ambiguous: tuple[str, str] | None = None  # two prefixes that fit equally well

    @cached_property
    def pairs(self) -> dict[int, tuple[str, Tensor, Value]]:
        """Returns the name, the tensor and its value, by the tensor's id.

        The source needs only one name of a tied weight, which also serves the copies that PEFT has made of it.
        """
        values = {id(t): self.saved[name] for name, tensors in self.own.items() if name in self.saved for t in tensors}
        found: dict[int, tuple[str, Tensor, Value]] = {}
        for name, tensors in self.own.items():
            if value := next((values[id(tensor)] for tensor in tensors if id(tensor) in values), None):
                found |= {id(tensor): (name, tensor, value) for tensor in tensors}
        return found


def best_match(module: nn.Module, source: Source) -> Match:
    """Returns the match that gives values to the most tensors. Raises if two submodules fit equally well."""
    state = {name: [value] for name, value in module.state_dict(keep_vars=True).items() if is_weight(name, value)}
    plain = [_by_prefix(state, source, sees_adapters=True), _by_prefix(adapters.base_tensors(module), source)]
    converted = [_by_transformers(model, source) for model in dict.fromkeys(pretrained.models_in(module))]
    # The first wins a tie. Some conversions change values and not names, and only transformers' files need those.
    matches = [*converted, *plain] if source.config("config.json") else [*plain, *converted]
    best = max(matches, key=lambda match: len(match.pairs))
    equals = [match.model for match in converted if len(match.pairs) == len(best.pairs) > 0]
    if best.model is not None and len(equals) > 1:
        first, second, *_ = (f"{name}." for name, each in module.named_modules() if each in equals)
        best.ambiguous = first, second
    if best.ambiguous:
        first, second = best.ambiguous
        raise ValueError(f"{source.path} fits under both {first!r} and {second!r}. Pass the submodule that it is for.")
    return best


def extra_state_keys(module: nn.Module, match: Match, source: Source) -> list[tuple[str, nn.Module]]:
    """Returns the layers that have a `set_extra_state`, each with the key that the source should have for it."""
    root = match.model or module
    layers = root.named_modules(remove_duplicate=False) if match.sees_adapters else adapters.base_modules(root)
    (added, removed), _ = _renamings(match.own, source.tensors).most_common(1)[0]
    return [
        (removed + f"{name}.{EXTRA_STATE}".lstrip(".").removeprefix(added), layer)
        for name, layer in layers
        if type(layer).set_extra_state is not nn.Module.set_extra_state
    ]


def _by_transformers(model: nn.Module, source: Source) -> Match:
    own = adapters.base_tensors(model)
    saved = pretrained.converted(model, {name: tensors[0] for name, tensors in own.items()}, source)
    return Match(own, saved, model=model)


def _by_prefix(own: Mapping[str, list[Tensor]], source: Source, sees_adapters: bool = False) -> Match:
    """Returns the match that adds or removes the one prefix with which the most names agree."""
    (best, most), *others = _renamings(own, source.tensors).most_common(2)
    saved = {
        best.added + key.removeprefix(best.removed): Saved.of(source, key)
        for key in source.tensors
        if key.startswith(best.removed)
    }
    match = Match(own, saved, sees_adapters)
    if most and best != _Renaming() and others:
        second, count = others[0]
        if count == most:
            match.ambiguous = best.added or best.removed, second.added or second.removed
    return match


class _Renaming(NamedTuple):
    """A prefix that is added to the source's names, or one that is removed from them."""

    added: str = ""
    removed: str = ""


def _renamings(own: Collection[str], saved: Collection[str]) -> Counter[_Renaming]:
    """Counts, for each possible renaming, how many names agree after it."""
    counts = Counter({_Renaming(): sum(name in saved for name in own)})
    counts.update(_Renaming(added=prefix) for name in own for prefix, rest in _splits(name) if rest in saved)
    counts.update(_Renaming(removed=prefix) for name in saved for prefix, rest in _splits(name) if rest in own)
    return counts


def _splits(name: str) -> list[tuple[str, str]]:
    """Returns the prefixes with the remainders: for `a.b.c`, `a.` with `b.c` and `a.b.` with `c`."""
    ends = [position + 1 for position, letter in enumerate(name) if letter == "."]
    return [(name[:end], name[end:]) for end in ends[:_PREFIX_DEPTH]]
