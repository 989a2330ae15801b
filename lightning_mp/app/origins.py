"""Which keys of a job's config the user has set, and which are only the command's defaults."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import resources
from pathlib import Path
from typing import Any

import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import OmegaConf

from lightning_mp._compat.checkout import CONFIGS
from lightning_mp.app.arguments import key_of

PACKAGE = "lightning_mp.configs"


def users_settings(hydra: Any, overrides: list[str]) -> list[str]:
    """As `key=value`, all that the command line and the user's own files have set. `hydra` is Hydra's config."""
    loader, found = GlobalHydra.instance().config_loader(), dict[str, Any]()
    typed: Any = OmegaConf.to_container(hydra.overrides.hydra)
    search = [each for each in typed if key_of(each) == "hydra.searchpath"]
    for default in loader.compute_defaults_list(hydra.job.config_name, search + overrides, RunMode.RUN).defaults:
        content, is_users = _file(hydra.runtime.config_sources, str(default.config_path))
        for key, value in leaves(default.package or "", content):
            if is_users:
                found[key] = value
            else:  # the later file wins
                found.pop(key, None)
    for override in OverridesParser.create().parse_overrides(overrides):
        found.update(leaves(override.key_or_group, override.value()))
    return [f"{key}={value}" for key, value in found.items()]


def _file(sources: Sequence[Any], name: str) -> tuple[dict[str, Any], bool]:
    """Its content, and whether it is the user's. Hydra takes a file from the first of its sources that has one."""
    for source in sources:
        with suppress(ImportError, FileNotFoundError):
            folder = resources.files(source.path.replace("/", ".")) if source.schema == "pkg" else Path(source.path)
            text = folder.joinpath(f"{name.removesuffix('.yaml')}.yaml").read_text("utf-8")
            return yaml.safe_load(text) or {}, source.path != PACKAGE
    return {}, False


def leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from leaves(f"{key}.{name}".lstrip("."), inner)
    else:
        yield key, value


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
