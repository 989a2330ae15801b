"""Adds the quotes that Hydra's override grammar needs around paths and prompts, so that the shell's are enough."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

_TEXT_KEYS = re.compile(r"\+*(data\.path|ckpt_path|model\.(name|prompt)|hydra\.(run|sweep)\.dir|report\.\w+)")


def quoted(words: Sequence[str]) -> list[str]:
    """Returns the command line with quotes around each text that Hydra would reject or read as something else."""
    is_sweep = not {"-m", "--multirun"}.isdisjoint(words)
    return [_quoted(word, is_sweep) for word in words]


def _quoted(word: str, is_sweep: bool) -> str:
    key, _, value = word.partition("=")
    is_text = _TEXT_KEYS.fullmatch(key) or ("/" in value and _exists(value))
    if word.startswith("-") or not value or (value.isascii() and not is_text):
        return word
    has_choices = is_sweep and not _exists(value)
    values = value.split(",") if has_choices else [value]
    if any("${" in each and _exists(each) for each in values):  # This is a file's name, and not an interpolation.
        values = [each.replace("${", "\\${") for each in values]
    elif value == value.strip():
        with suppress(HydraException):
            override = OverridesParser.create().parse_override(word)
            stays_text = has_choices if override.is_sweep_override() else isinstance(override.value(), str | None)
            if stays_text or not is_text:
                return word
    return f"{key}={','.join(map(in_quotes, values))}"


def in_quotes(value: str) -> str:
    return QuotedString(value, Quote.single).with_quotes()


def _exists(path: str) -> bool:
    return os.path.exists(os.path.expanduser(path))
