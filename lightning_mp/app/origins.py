"""Tells the user's settings from the defaults of the built-in models, which a user's own module must not get.

The config files write such a default as `${built_in:128}`. Any file or override that sets the key replaces that mark,
even if it repeats the value. Importing `lightning_mp.configs`, as Hydra does, registers the resolver.
"""

import re
from collections.abc import Iterator
from typing import Any

from omegaconf import DictConfig, OmegaConf


def fill_in_defaults(config: DictConfig) -> set[str]:
    """Replaces each mark in `config` with its value, and returns the dotted keys that had one."""
    keys = {key for key, value in leaves(OmegaConf.to_container(config)) if str(value).startswith("${built_in:")}
    for key in keys:
        OmegaConf.update(config, key, OmegaConf.select(config, key))
    return keys


def is_referenced(name: str, config: DictConfig) -> bool:
    """Returns whether an interpolation in `config` mentions the key `name`."""
    return bool(re.search(rf"\$\{{[^}}]*\b{re.escape(name)}\b", str(OmegaConf.to_container(config))))


def leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the dotted key and the value of everything in nested dicts."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from leaves(inner, f"{key}.{name}".lstrip("."))
    else:
        yield key, value
