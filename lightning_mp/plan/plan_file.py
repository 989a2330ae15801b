"""Reads a saved plan. A user may have edited the file, so the type of every value is checked."""

import glob
import json
import os
from pathlib import Path
from types import NoneType
from typing import Any

from lightning_mp.plan.plan import Plan, check_version

# The schema. A list holds any number of one type, a tuple holds one of each, and a set gives alternatives.
_LAYER = {"shape": [int], "partners": [str], "elements_sent": {int, float}, "why": str, "paired": bool}
_LAYER |= {"weight": str, "bias": {str, NoneType}, "in_axis": int, "out_axis": int, "is_table": bool}
_PLAN = {"ranks": int, "layerwise": bool, "parameters": int, "layers": [_LAYER], "others": [(str, [int], str)]}
_PLAN |= {"gathers": [(str, str, str)], "given_whole": [(str, str, str)], "plain_functions": [str]}
_OPTIONAL: dict[str, Any] = {"sequence_parallel": [str], "peak": (int, int, [(int, str)])}
_OPTIONAL |= {"context_parallel": ([(str, int, [int])], [(str, int)])}
_TYPE_NAMES = {int: "a whole number", float: "a number", str: "a text", bool: "true or false", NoneType: "null"}


def read(path: str | os.PathLike) -> Plan | dict[str, Any]:
    """Returns the saved plan, or only a style for each layer if "ranges" are missing or contradict a style."""
    try:
        return from_data(json.loads(Path(path).read_bytes(), parse_float=_number))
    except (ValueError, TypeError, LookupError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"plan: cannot use {path}: {reason}. `strategy.plan.save(path)` writes a plan.") from None


def from_data(content: dict[str, Any]) -> Plan | dict[str, Any]:
    """Returns what `read` does, for content that `json` has parsed."""
    _check(content, {"format_version": int})
    check_version(content["format_version"])
    _check(content, {"layers": [{"name": str, "cut": str}]})
    layers = [each | {"cut": each["cut"].strip().lower()} for each in content["layers"]]
    if "ranks" not in content or any(bool(each.get("ranges")) == (each["cut"] == "replicate") for each in layers):
        return {glob.escape(each["name"]): each["cut"] for each in layers}
    _check({"others": [], "plain_functions": []} | content, _PLAN)
    _check(content, {key: kind for key, kind in _OPTIONAL.items() if content.get(key) is not None})
    for each in layers:
        if each["cut"] != "replicate":
            _check(each["ranges"], [[(int, int)]], f'the "ranges" of {each["name"]}')
    plan = Plan.__new__(Plan)
    plan.__setstate__(content | {"layers": layers})
    return plan


def _number(text: str) -> int | float:
    """Parses a JSON float, as an int if it is one. Some tools write 2 as 2.0."""
    return int(value) if (value := float(text)).is_integer() else value


def _check(value: Any, kind: Any, where: str = "") -> None:
    """Raises unless `value` matches the schema `kind`. `where` is the value's path in the file."""
    if isinstance(kind, dict):
        fits, wanted = isinstance(value, dict), "an object"
    elif isinstance(kind, list):
        fits, wanted = isinstance(value, list | tuple), "a list"
    elif isinstance(kind, tuple):
        fits, wanted = isinstance(value, list | tuple) and len(value) == len(kind), f"a list of {len(kind)}"
    else:
        kinds = kind if isinstance(kind, set) else {kind}
        fits, wanted = type(value) in kinds, " or ".join(sorted(_TYPE_NAMES[each] for each in kinds))
    if not fits:
        raise ValueError(f"{where or 'its content'} must be {wanted}, not {json.dumps(value)[:40]}")
    if isinstance(kind, dict):
        for key in kind:
            _check(value[key], kind[key], f"{where}.{key}".lstrip("."))
    elif isinstance(kind, list | tuple):
        for number, each in enumerate(value):
            _check(each, kind[number % len(kind)], f"{where}[{number}]")
