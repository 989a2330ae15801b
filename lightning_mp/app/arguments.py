"""The command line, before and after Hydra has read it."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from lightning_mp._compat.checkout import CONFIGS

_TEXTS = re.compile(r"data\.path|ckpt_path|model\.(name|prompt)|hydra\.(run|sweep)\.dir|report\.\w+")


def quoted(words: Sequence[str]) -> list[str]:
    """Hydra's grammar has no accents, and its own meaning for brackets and commas. Paths and prompts may have them."""
    is_sweep = not {"-m", "--multirun"}.isdisjoint(words)
    return [_quoted(word, is_sweep) for word in words]


def _quoted(word: str, is_sweep: bool) -> str:
    key, _, value = word.partition("=")
    is_text, exists = _TEXTS.fullmatch(key.lstrip("+")), os.path.exists(os.path.expanduser(value))
    if word.startswith("-") or not value or not (is_text or not value.isascii() or (exists and "/" in value)):
        return word
    with suppress(HydraException):
        override = OverridesParser.create().parse_override(word)
        if (is_sweep and not exists) if override.is_sweep_override() else isinstance(override.value(), str | None):
            return word
        if not is_text and not exists:
            return word
    values = value.split(",") if is_sweep and not exists else [value]
    return f"{key}={','.join(QuotedString(each, Quote.single).with_quotes() for each in values)}"


def set_in_files(hydra: Any) -> list[str]:
    """As overrides, what the user's own config files have set. `hydra` is Hydra's config."""
    chosen = {f"{group}/{option}": group for group, option in hydra.runtime.choices.items()}
    folders = [Path(source.path) for source in hydra.runtime.config_sources if source.schema == "file"]
    found = []
    for folder, (name, group) in product(folders, (chosen | {hydra.job.config_name: ""}).items()):
        if (path := folder / f"{name.removesuffix('.yaml')}.yaml").is_file():
            content = yaml.safe_load(text := path.read_text("utf-8")) or {}
            for section, values in (content if not group or "@package _global_" in text else {group: content}).items():
                items = values.items() if isinstance(values, dict) else [("", values)]
                found += [f"{section}.{key}".rstrip(".") + f"={value}" for key, value in items]
    return found


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def drop_defaults(config: dict[str, Any], model: str, overrides: Sequence[str]) -> None:
    """Those of the built-in models and their data, which a module of the user's would otherwise get as arguments."""
    defaults, given = _read("config.yaml"), set(map(key_of, overrides))
    of_model = _read(f"model/{model}.yaml")
    for section, values in (of_model if "model" in of_model else {"model": of_model}).items():
        defaults[section] = defaults.get(section, {}) | values if isinstance(values, dict) else values
    keys = [(section, key) for section in ("model", "data") for key in defaults[section] if key != "_target_"]
    if not {"max_epochs", "max_time"}.isdisjoint(config["trainer"]):
        keys.append(("trainer", "max_steps"))
    for section, key in keys:
        if f"{section}.{key}" not in given and config[section].get(key, ...) == defaults[section][key]:
            del config[section][key]
    if "learning_rate" in given and not any("learning_rate}" in each for each in overrides):
        raise ValueError("learning_rate is for the built-in models. Give your module's own, as ++model.<name>=<value>.")


def _read(name: str) -> dict[str, Any]:
    """Nothing for a file of the user's."""
    return yaml.safe_load((CONFIGS / name).read_text()) if (CONFIGS / name).is_file() else {}
