"""A plan as a JSON file. Its "layers" have the keys of those in the advice's plan.json, and the exact cuts besides."""

import glob
import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from lightning_mp.planning.discovery import Layer
from lightning_mp.planning.plan import Choice, GivenWhole, Other, Plan
from lightning_mp.tensor.cut import Cut

FORMAT_VERSION = 1
_OF_THE_LAYER = ("weight", "bias", "in_axis", "out_axis", "is_table")


def summary(choice: Choice) -> dict[str, Any]:
    return {
        "name": choice.layer.name,
        "shape": choice.layer.shape,
        "cut": choice.style,
        "partners": choice.partners,
        "elements_sent": choice.traffic,
        "why": choice.why,
    }


def write(plan: Plan, path: str | os.PathLike) -> None:
    layers = [
        summary(choice)
        | {key: getattr(choice.layer, key) for key in _OF_THE_LAYER}
        | {"paired": choice.paired, "ranges": choice.cut and choice.cut.ranges}
        for choice in plan.choices
    ]
    content = {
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
    Path(path).write_text(json.dumps(content, indent=2) + "\n")


def read(path: str | os.PathLike) -> Plan | dict[str, Any]:
    """The plan. Or only the styles, by globs, if the "ranges" are missing, as in the advice's file, or out of date."""
    try:
        content = json.loads(Path(path).read_bytes())
        if content["format_version"] > FORMAT_VERSION:
            raise ValueError(f"it has format version {content['format_version']}, which needs a newer lightning_mp")
        layers = content["layers"]
        if "ranks" not in content or any(bool(each.get("ranges")) == (each["cut"] == "replicate") for each in layers):
            return {glob.escape(each["name"]): each["cut"] for each in layers}
        choices = [_choice(each, content["ranks"]) for each in layers]
        gathers, given_whole = map(tuple, content["gathers"]), [GivenWhole(*each) for each in content["given_whole"]]
        others = [Other(name, tuple(shape), why) for name, shape, why in content.get("others", ())]
        ranks, parameters, layerwise = content["ranks"], content["parameters"], content["layerwise"]
        by_tokens = None if content.get("sequence_parallel") is None else frozenset(content["sequence_parallel"])
        return Plan(ranks, choices, list(gathers), parameters, given_whole, layerwise, by_tokens, others)
    except (ValueError, TypeError, LookupError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"plan: cannot use {path}: {reason}. `strategy.plan.save(path)` writes a plan.") from None


def _choice(entry: dict[str, Any], ranks: int) -> Choice:
    name, style = entry["name"], entry["cut"]
    layer = Layer(name=name, shape=tuple(entry["shape"]), aliases=(name,), **{key: entry[key] for key in _OF_THE_LAYER})
    if style == "replicate":
        return Choice(layer, entry["why"])
    axis = layer.axis(style)
    if axis is None:
        raise ValueError(f"{name} has the unknown style {style!r}")
    runs = sorted((start, stop, rank) for rank, own in enumerate(entry["ranges"]) for start, stop in own)
    starts, stops, owners = zip(*runs)
    if len(entry["ranges"]) != ranks or [*starts, layer.shape[axis]] != [0, *stops]:
        raise ValueError(f'the "ranges" of {name} do not divide its {layer.shape[axis]} indices; delete them')
    cut = Cut(np.repeat(owners, np.subtract(stops, starts)), ranks)
    return Choice(layer, entry["why"], axis, cut, tuple(entry["partners"]), entry["paired"], entry["elements_sent"])
