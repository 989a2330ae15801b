"""The command line, before and after Hydra has read it."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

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
    values = value.split(",") if is_sweep and not exists else [value]
    if any("${" in each and os.path.exists(os.path.expanduser(each)) for each in values):
        return f"{key}=" + ",".join(_in_quotes(each.replace("${", "\\${")) for each in values)  # no interpolations
    with suppress(HydraException):
        override = OverridesParser.create().parse_override(word)
        if (is_sweep and not exists) if override.is_sweep_override() else isinstance(override.value(), str | None):
            return word if value == value.strip() else f"{key}={_in_quotes(value)}"
        if not is_text and not exists:
            return word
    return f"{key}={','.join(map(_in_quotes, values))}"


def _in_quotes(value: str) -> str:
    return QuotedString(value, Quote.single).with_quotes()


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")
