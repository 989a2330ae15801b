"""Formats a plan as a table of all weights, the largest first, in lines that fit a terminal."""

import math
import os
import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from lightning_mp.plan.discovery import COMPUTED, Layer
from lightning_mp.plan.peak import Peak

if TYPE_CHECKING:
    from lightning_mp.plan.plan import CustomFunctionGather, Plan, Splits

_WIDTH, _NAME_WIDTH = 100, 44
_MOST_ROWS, _MOST_NOTES = 12, 8
_CUSTOM_FUNCTIONS = (
    "A custom autograd.Function that reads raw memory gets full tensors in every step, so each rank does all its work "
    "and stores all that it saves. Declare its independent axes with `lightning_mp.register_rule`, or avoid the "
    "all-gather with `plan={'<name>': 'replicate'}`."
)


class _Row(NamedTuple):
    name: str
    shape: str
    style: str
    why: str
    weights: int
    number: int = 1  # How many layers or parameters the row stands for.


def describe(plan: "Plan") -> str:
    lines = _of_layers(plan) if plan.context is None else _of_splits(plan.context, plan.ranks)
    if plan.context is not None and plan.sharded_share:
        lines.append(f"  {plan.sharded_share:.1%} of the weights are sharded as `plan` says, and gathered for each use")
    return "\n".join(lines if plan.peak is None else [describe_peak(plan.peak), *lines])


def _of_splits(splits: "Splits", ranks: int) -> list[str]:
    layers = Counter((_pattern(name), axis, "×".join(map(str, shape))) for name, axis, shape in splits.layers)
    notes = [
        f"{_counted(name, n)} splits its input of {shape} along axis {axis}"
        for (name, axis, shape), n in layers.items()
    ]
    gathers = [f"{function} gathers {size_text(size)} of split tensors" for function, size in splits.gathers]
    for listed, rest in ((notes, "layers"), (gathers, "gathers")):
        if len(listed) > _MOST_NOTES:
            listed[_MOST_NOTES:] = [f"and {len(listed) - _MOST_NOTES} more: see plan.context.{rest}"]
    lines = [part for note in (*notes, *gathers) for part in _wrapped(note, "  ", "    ")]
    return [f"{ranks} ranks split each sample (context parallelism)", *lines]


def _of_layers(plan: "Plan") -> list[str]:
    sharded = sum(choice.axis is not None for choice in plan.choices)
    head = f"{sharded} of {len(plan)} layers are sharded over {plan.ranks} ranks"
    rows = _largest_first([*_merge_repeats(_with_unlisted(list(_rows(plan)), plan.parameters))])
    rows[_MOST_ROWS:] = _totals(rows[_MOST_ROWS:])
    total = max(plan.parameters, 1)
    common = len(os.path.commonprefix([name.split(".")[:-1] for name in plan if len(name) > _NAME_WIDTH]))
    cells = [
        (_counted(_short(r.name, common), r.number), r.shape, _percentage(r.weights / total), r.style, r.why)
        for r in rows
    ]
    lines = [part for line, row in zip(table(cells), rows) for part in _fitted(line, row.why)]
    notes = [part for note in _notes(plan) for part in _wrapped(note, "  ", "    ")]
    return [f"{head} ({plan.sharded_share:.1%} of the weights)", *lines, *notes]


def describe_peak(peak: Peak) -> str:
    return f"predicted peak: {size_text(peak.of_rank)} on a rank, {size_text(peak.of_one_device)} on one device"


def size_text(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def _rows(plan: "Plan") -> Iterator[_Row]:
    """Yields rows in which each parameter counts once. A row layer's bias is replicated, so it is among the vectors."""
    cuts, seen = plan.cuts(), set[str | None]()
    for choice in plan.choices:
        layer = choice.layer
        weights = math.prod(layer.shape) * (layer.weight not in seen and choice.why != COMPUTED)
        weights += layer.shape[layer.out_axis] * (layer.bias in cuts and layer.bias not in seen)
        why = choice.why if layer.weight not in seen else f"{choice.why} (tied)"
        seen |= {layer.weight, layer.bias}
        yield _Row(layer.name, _shape_text(layer), choice.style, why, weights)
    for name, shape, why in plan.others:
        if len(shape) > 1:
            yield _Row(name, "×".join(map(str, shape)), "replicate", why, math.prod(shape))
    if vectors := [math.prod(shape) for _, shape, _ in plan.others if len(shape) <= 1]:
        yield _Row("vectors", "", "replicate", "such as norms", sum(vectors), len(vectors))


def _with_unlisted(rows: list[_Row], total: int) -> list[_Row]:
    """Adds a row for the weights that a plan from an earlier release does not list."""
    rest = total - sum(row.weights for row in rows)
    why = "the saved plan does not list them; a new one may shard them"
    return [*rows, _Row("unlisted", "", "replicate", why, rest)] if rest > 0 else rows


def _merge_repeats(rows: Sequence[_Row]) -> Iterator[_Row]:
    """Merges the rows that differ only in the numbers in their names, as those of repeated blocks do."""
    groups = defaultdict(list)
    for row in rows:
        groups[_pattern(row.name), row.shape, row.style, _pattern(row.why)].append(row)
    for (name, *_), each in groups.items():
        weights = sum(row.weights for row in each)
        yield each[0] if len(each) == 1 else each[0]._replace(name=name, weights=weights, number=len(each))


def _totals(rows: Sequence[_Row]) -> list[_Row]:
    """Returns one row for all that are sharded, and one for each reason to stay replicated."""
    groups = defaultdict(list)
    for row in rows:
        groups[(row.style, row.why) if row.style == "replicate" else ("sharded", "see plan.choices")].append(row)
    totals = {key: (sum(row.weights for row in each), sum(row.number for row in each)) for key, each in groups.items()}
    summed = [each[0] if len(each) == 1 else _Row("others", "", *key, *totals[key]) for key, each in groups.items()]
    return _largest_first(summed)


def _largest_first(rows: list[_Row]) -> list[_Row]:
    return sorted(rows, key=lambda row: -row.weights)


def _percentage(fraction: float) -> str:
    return ("<0.1%" if 0 < fraction < 0.001 else f"{fraction:.1%}").rjust(6)


def _short(name: str, common: int) -> str:
    """Shortens a name to a glob that matches it. It drops the first `common` parts, and then parts from the middle."""
    parts = name.split(".")
    first, *rest = parts[min(common, len(parts) - 1) :]
    start = ["*"] * bool(common) + [first]
    ends = (rest[n:] for n in range(1, len(rest)) if any(map(str.isidentifier, rest[n:])))
    tries = [parts, [*start, *rest], *([*start, "*", *end] for end in ends)]
    globs = (re.sub(r"\*(\.\*)+", "*", ".".join(each)) for each in tries)
    return next((glob for glob in globs if len(glob) <= _NAME_WIDTH), "*" + name[1 - _NAME_WIDTH :])


def _fitted(line: str, why: str) -> list[str]:
    """Returns the line, with the reason moved below it if the line is too long."""
    return [line] if len(line) <= _WIDTH else [line.removesuffix(why).rstrip(), *_wrapped(why, " " * 6, " " * 6)]


def _wrapped(text: str, first: str, others: str) -> list[str]:
    return textwrap.wrap(text, _WIDTH, initial_indent=first, subsequent_indent=others, break_on_hyphens=False)


def _notes(plan: "Plan") -> Iterator[str]:
    yield from _custom_function_notes(plan.custom_gathers)
    custom = {each.function for each in plan.custom_gathers}
    gathers = Counter((_pattern(layer), name, why) for layer, name, why in plan.gathers if name not in custom)
    for (layer, function, why), _ in gathers.most_common(_MOST_NOTES):
        yield f"{function} gathers the output of {layer}: {why}"
    if len(gathers) > _MOST_NOTES:
        yield f"and {len(gathers) - _MOST_NOTES} more gathers: see plan.gathers"
    if plan.by_tokens is not None:
        names = ", ".join(sorted(set(map(_pattern, plan.by_tokens)))[:4])
        yield f"sequence parallel: the outputs of {names or 'no layer, since none leads to a column layer'}"


def _custom_function_notes(given: Sequence["CustomFunctionGather"]) -> list[str]:
    layers: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for function, part, layer in given:
        layers[function, part][_pattern(layer)] = None
    notes = [f"{function} gathers the {part} of {', '.join(names)}" for (function, part), names in layers.items()]
    return [*notes[:_MOST_NOTES], _CUSTOM_FUNCTIONS] if notes else []


def _counted(name: str, count: int) -> str:
    return name if count == 1 else f"{name} (×{count})"


def _shape_text(layer: Layer) -> str:
    """Returns inputs × outputs for a matrix, and otherwise the shape of the weight."""
    shape = (layer.shape[layer.in_axis], layer.shape[layer.out_axis]) if len(layer.shape) == 2 else layer.shape
    return "×".join(map(str, shape))


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows]


def _pattern(text: str) -> str:
    """Replaces the indices in a dotted name by `*`."""
    return re.sub(r"(?<![^.])\d+(?=\.|$)", "*", text)
