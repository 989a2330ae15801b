"""A plan as a JSON file. Its "layers" have the keys of those in the advice's plan.json, and the exact cuts besides."""

import glob
import json
import os
from pathlib import Path
from types import NoneType
from typing import Any

import numpy as np

from lightning_mp.checkpoint import storage
from lightning_mp.plan.discovery import Layer
from lightning_mp.plan.plan import Choice, GivenWhole, Other, Plan
from lightning_mp.tensor.cut import Cut

FORMAT_VERSION = 1
_OF_THE_LAYER = ("weight", "bias", "in_axis", "out_axis", "is_table")
# What each key holds. A list has any number of its one kind, a tuple has one of each, and a set gives alternatives.
_LAYER = {"shape": [int], "partners": [str], "elements_sent": {int, float}, "why": str, "paired": bool}
_LAYER |= {"weight": str, "bias": {str, NoneType}, "in_axis": int, "out_axis": int, "is_table": bool}
_PLAN = {"ranks": int, "layerwise": bool, "parameters": int, "layers": [_LAYER], "others": [(str, [int], str)]}
_PLAN |= {"gathers": [(str, str, str)], "given_whole": [(str, str, str)]}
_WORDS = {int: "a whole number", float: "a number", str: "a text", bool: "true or false", NoneType: "null"}


def summary(choice: Choice) -> dict[str, Any]:
    return {
        "name": choice.layer.name,
        "shape": choice.layer.shape,
        "cut": choice.style,
        "partners": choice.partners,
        "elements_sent": choice.traffic,
        "why": choice.why,
    }


def as_data(plan: Plan) -> dict[str, Any]:
    """Returns the content of the plan's JSON file."""
    layers = [
        summary(choice)
        | {key: getattr(choice.layer, key) for key in _OF_THE_LAYER}
        | {"paired": choice.paired, "ranges": choice.cut and choice.cut.ranges}
        for choice in plan.choices
    ]
    return {
        "format_version": FORMAT_VERSION,
        "ranks": plan.ranks,
        "layerwise": plan.layerwise,
        "parameters": plan.parameters,
        "layers": layers,
        "gathers": plan.gathers,
        "given_whole": plan.given_whole,
        "others": plan.others,
        "sequence_parallel": None if plan.by_tokens is None else sorted(plan.by_tokens),
    }


def write(plan: Plan, path: str | os.PathLike) -> None:
    write_json(as_data(plan), path)


def write_json(content: dict[str, Any], path: str | os.PathLike) -> None:
    """It replaces only an earlier plan, and in one step, since all ranks may write the file and then read it."""
    file, text = Path(path), json.dumps(content, indent=2) + "\n"
    if file.exists() and not file.is_file():  # such as /dev/stdout
        file.write_text(text)
        return
    earlier = file.read_bytes() if file.exists() else b""
    if earlier.strip() and not (b'"format_version"' in earlier and b'"layers"' in earlier):
        raise FileExistsError(f"{path} is no plan, so it is not overwritten. Choose another name, or remove it.")
    storage.write_text(file, text)


def read(path: str | os.PathLike) -> Plan | dict[str, Any]:
    """The plan. Or only the styles, by globs, if the "ranges" are missing, as in the advice's file, or out of date."""
    try:
        return from_data(json.loads(Path(path).read_bytes(), parse_float=_number))
    except (ValueError, TypeError, LookupError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"plan: cannot use {path}: {reason}. `strategy.plan.save(path)` writes a plan.") from None


def from_data(content: dict[str, Any]) -> Plan | dict[str, Any]:
    """As `read`, for content that `json` has parsed."""
    _check(content, {"format_version": int})
    if content["format_version"] > FORMAT_VERSION:
        raise ValueError(f"it has format version {content['format_version']}, which needs a newer lightning_mp")
    _check(content, {"layers": [{"name": str, "cut": str}]})
    layers = [each | {"cut": each["cut"].strip().lower()} for each in content["layers"]]
    if "ranks" not in content or any(bool(each.get("ranges")) == (each["cut"] == "replicate") for each in layers):
        return {glob.escape(each["name"]): each["cut"] for each in layers}
    _check({"others": []} | content, _PLAN)
    choices = [_choice(each, content["ranks"]) for each in layers]
    gathers, given_whole = map(tuple, content["gathers"]), [GivenWhole(*each) for each in content["given_whole"]]
    others = [Other(name, tuple(shape), why) for name, shape, why in content.get("others", ())]
    ranks, parameters, layerwise = content["ranks"], content["parameters"], content["layerwise"]
    if (by_tokens := content.get("sequence_parallel")) is not None:
        _check(by_tokens, [str], "sequence_parallel")
        by_tokens = frozenset(by_tokens)
    return Plan(ranks, choices, list(gathers), parameters, given_whole, layerwise, by_tokens, others)


def _number(text: str) -> int | float:
    """Some tools write 2 as 2.0."""
    return int(value) if (value := float(text)).is_integer() else value


def _check(value: Any, kind: Any, place: str = "") -> None:
    """Raise unless `value` is of that kind. `place` is its path in the file."""
    if isinstance(kind, dict):
        fits, wanted = isinstance(value, dict), "an object"
    elif isinstance(kind, list):
        fits, wanted = isinstance(value, list), "a list"
    elif isinstance(kind, tuple):
        fits, wanted = isinstance(value, list) and len(value) == len(kind), f"a list of {len(kind)}"
    else:
        kinds = kind if isinstance(kind, set) else {kind}
        fits, wanted = type(value) in kinds, " or ".join(sorted(_WORDS[each] for each in kinds))
    if not fits:
        raise ValueError(f"{place or 'its content'} must be {wanted}, not {json.dumps(value)[:40]}")
    if isinstance(kind, dict):
        for key in kind:
            _check(value[key], kind[key], f"{place}.{key}".lstrip("."))
    elif isinstance(kind, list | tuple):
        for number, each in enumerate(value):
            _check(each, kind[number % len(kind)], f"{place}[{number}]")


def _choice(entry: dict[str, Any], ranks: int) -> Choice:
    name, style = entry["name"], entry["cut"]
    layer = Layer(name=name, shape=tuple(entry["shape"]), aliases=(name,), **{key: entry[key] for key in _OF_THE_LAYER})
    if style == "replicate":
        return Choice(layer, entry["why"])
    axis = layer.axis(style)
    if axis is None:
        raise ValueError(f"{name} has the unknown style {style!r}")
    if len({layer.in_axis, layer.out_axis}.intersection(range(len(layer.shape)))) != 2:
        raise ValueError(f'"in_axis" and "out_axis" of {name} must be two axes of its shape')
    _check(entry["ranges"], [[(int, int)]], f'the "ranges" of {name}')
    runs = sorted((start, stop, rank) for rank, own in enumerate(entry["ranges"]) for start, stop in own)
    starts, stops, owners = zip(*runs) if runs else ((), (), ())
    if len(entry["ranges"]) != ranks or [*starts, layer.shape[axis]] != [0, *stops]:
        raise ValueError(f'the "ranges" of {name} do not divide its {layer.shape[axis]} indices; delete them')
    cut = Cut(np.repeat(owners, np.subtract(stops, starts)), ranks)
    return Choice(layer, entry["why"], axis, cut, tuple(entry["partners"]), entry["paired"], entry["elements_sent"])
