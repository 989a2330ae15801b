"""A plan: how every layer is sharded, and why. It is plain data, and pickles as the content of its JSON file."""

import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lightning_mp.checkpoint import storage
from lightning_mp.plan.discovery import Layer
from lightning_mp.plan.peak import Peak
from lightning_mp.plan.printing import describe
from lightning_mp.plan.trace import Trace
from lightning_mp.tensor.cut import Cut

FORMAT_VERSION = 1
_LAYER_KEYS = ("weight", "bias", "in_axis", "out_axis", "is_table")


@dataclass(frozen=True)
class Choice:
    """How one layer is sharded. A replicated layer has no `axis` and no `cut`."""

    layer: Layer
    why: str
    axis: int | None = None
    cut: Cut | None = None
    partners: tuple[str, ...] = ()
    paired: bool = False  # Its partners or the loss take its shards as they are, with no all-gather.
    traffic: int = 0  # The elements that a rank sends for it in one step.

    @property
    def style(self) -> str:
        return "replicate" if self.axis is None else "column" if self.axis == self.layer.out_axis else "row"

    def summary(self) -> dict[str, Any]:
        """Returns the keys of a layer that a saved plan and the advice's JSON file have in common."""
        return {
            "name": self.layer.name,
            "shape": self.layer.shape,
            "cut": self.style,
            "partners": self.partners,
            "elements_sent": self.traffic,
            "why": self.why,
        }


class CustomFunctionGather(NamedTuple):
    """The "weight" or the "output" of a sharded layer is all-gathered for a custom autograd Function."""

    function: str
    part: str
    layer: str


class OtherParameter(NamedTuple):
    """A parameter that is neither a layer's weight nor a sharded bias, and why it stays replicated."""

    name: str
    shape: tuple[int, ...]
    why: str


class Splits(NamedTuple):
    """What context parallelism did in the traced step. Both lists are empty before that."""

    layers: Sequence[tuple[str, int, Sequence[int]]] = ()  # Each is a layer that split its input, the axis, the shape.
    gathers: Sequence[tuple[str, int]] = ()  # Each is a function that gathered split tensors, and their bytes.


@dataclass(frozen=True, eq=False, repr=False)
class Plan(Mapping[str, str]):
    """Maps each layer's name to "column", "row" or "replicate". Print it for the summary."""

    __module__ = "lightning_mp"  # Pickles hold the public name, which stays valid when this file moves.

    ranks: int
    choices: Sequence[Choice]
    gathers: Sequence[tuple[str, str, str]]  # Each is a layer, a function that all-gathers its output, and the reason.
    parameters: int  # The number of elements in all the module's parameters.
    custom_gathers: Sequence[CustomFunctionGather] = ()
    layerwise: bool = False
    by_tokens: frozenset[str] | None = None  # Under sequence parallelism, the row layers whose outputs are sharded.
    others: Sequence[OtherParameter] = ()
    plain_functions: frozenset[str] = frozenset()  # The custom Functions that run on the sharded tensors.
    peak: Peak | None = None  # It is known once a step has run under this plan.
    context: Splits | None = None  # It is None without context parallelism.

    def __getitem__(self, name: str) -> str:
        return self._styles[name]

    def __iter__(self) -> Iterator[str]:
        return (choice.layer.name for choice in self.choices)

    @cached_property
    def _styles(self) -> dict[str, str]:
        return {choice.layer.name: choice.style for choice in self.choices}

    def __len__(self) -> int:
        return len(self.choices)

    def cuts(self) -> dict[str, tuple[int, Cut, Choice]]:
        """Returns the sharded axis, its cut and the layer's choice, by the name of each sharded parameter."""
        found = {}
        for choice in self.choices:
            if choice.axis is not None and choice.cut is not None:
                found[choice.layer.weight] = (choice.axis, choice.cut, choice)
                if choice.style == "column" and choice.layer.bias:
                    found[choice.layer.bias] = (0, choice.cut, choice)
        return found

    def _sharded_shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns the full shape of each sharded weight and bias, by its name."""
        return {
            name: choice.layer.shape if name == choice.layer.weight else (cut.size,)
            for name, (_, cut, choice) in self.cuts().items()
        }

    @property
    def sharded_share(self) -> float:
        """The fraction of the module's parameter elements that are sharded."""
        return sum(map(math.prod, self._sharded_shapes().values())) / max(self.parameters, 1)

    def fits(self, trace: Trace, ranks: int, layerwise: bool = False) -> bool:
        """Returns whether the traced module can follow this plan unchanged on so many ranks."""
        planned = {choice.layer.weight for choice in self.choices}
        obstructed = {layer.weight for layer in trace.layers if layer.obstacle}
        is_same_size = self.parameters == trace.parameters  # Older files list no convolutions and no experts.
        shapes = self._sharded_shapes()
        return (
            (self.ranks, self.layerwise) == (ranks, layerwise)
            and (is_same_size or all(layer.weight in planned for layer in trace.layers))
            and all(name not in obstructed and trace.shardable.get(name) == shape for name, shape in shapes.items())
        )

    def save(self, path: str | os.PathLike) -> None:
        """Writes the plan as JSON. `HybridParallelStrategy(plan=path)` then follows it without a dry run."""
        write_json(self.__getstate__(), path)

    def __getstate__(self) -> dict[str, Any]:
        """Returns the content of the JSON file, which is also all that a pickle holds. It has only built-in types."""
        ranges = {cut: cut and cut.ranges for cut in {choice.cut for choice in self.choices}}  # Blocks repeat cuts.
        layers = [
            choice.summary()
            | {key: getattr(choice.layer, key) for key in _LAYER_KEYS}
            | {"paired": choice.paired, "ranges": ranges[choice.cut]}
            for choice in self.choices
        ]
        return {
            "format_version": FORMAT_VERSION,
            "ranks": self.ranks,
            "layerwise": self.layerwise,
            "parameters": self.parameters,
            "layers": layers,
            "gathers": list(self.gathers),
            "given_whole": list(map(tuple, self.custom_gathers)),
            "others": list(map(tuple, self.others)),
            "plain_functions": sorted(self.plain_functions),
            "peak": self.peak and [self.peak.of_rank, self.peak.of_one_device, list(self.peak.causes)],
            "sequence_parallel": None if self.by_tokens is None else sorted(self.by_tokens),
            "context_parallel": self.context and list(map(list, self.context)),
        }

    def __setstate__(self, content: dict[str, Any]) -> None:
        check_version(content["format_version"])
        by_tokens = content.get("sequence_parallel")
        vars(self).update(
            ranks=content["ranks"],
            choices=[_read_choice(entry, content["ranks"]) for entry in content["layers"]],
            gathers=list(map(tuple, content["gathers"])),
            parameters=content["parameters"],
            custom_gathers=[CustomFunctionGather(*each) for each in content["given_whole"]],
            layerwise=content["layerwise"],
            by_tokens=None if by_tokens is None else frozenset(by_tokens),
            others=[OtherParameter(name, tuple(shape), why) for name, shape, why in content.get("others", ())],
            plain_functions=frozenset(content.get("plain_functions", ())),
            peak=Peak(*content["peak"]) if content.get("peak") else None,
            context=Splits(*content["context_parallel"]) if content.get("context_parallel") else None,
        )

    def __repr__(self) -> str:
        return describe(self)


def check_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(f"the plan has format version {version}, which needs a newer lightning_mp")


def _read_choice(entry: dict[str, Any], ranks: int) -> Choice:
    name, style = entry["name"], entry["cut"]
    layer = Layer(name=name, shape=tuple(entry["shape"]), aliases=(name,), **{key: entry[key] for key in _LAYER_KEYS})
    if style == "replicate":
        return Choice(layer, entry["why"])
    axis = layer.axis(style)
    if axis is None:
        raise ValueError(f"{name} has the unknown style {style!r}")
    if len({layer.in_axis, layer.out_axis}.intersection(range(len(layer.shape)))) != 2:
        raise ValueError(f'"in_axis" and "out_axis" of {name} must be two axes of its shape')
    runs = sorted((start, stop, rank) for rank, own in enumerate(entry["ranges"]) for start, stop in own)
    starts, stops, owners = np.array(runs, dtype=np.int64).reshape(-1, 3).T
    if len(entry["ranges"]) != ranks or not np.array_equal(np.append(starts, layer.shape[axis]), np.append(0, stops)):
        raise ValueError(f'the "ranges" of {name} do not divide its {layer.shape[axis]} indices; delete them')
    block = int(np.gcd.reduce(stops)) or 1
    cut = Cut(np.repeat(owners, (stops - starts) // block), ranks, block)
    return Choice(layer, entry["why"], axis, cut, tuple(entry["partners"]), entry["paired"], entry["elements_sent"])


def write_json(content: dict[str, Any], path: str | os.PathLike) -> None:
    """Writes a plan's file atomically, since all ranks may write it and then read it. It overwrites only a plan."""
    file, text = Path(path), json.dumps(content, indent=2) + "\n"
    if file.exists() and not file.is_file():  # A device such as /dev/stdout cannot be replaced.
        file.write_text(text)
        return
    earlier = file.read_bytes() if file.exists() else b""
    if earlier.strip() and not (b'"format_version"' in earlier and b'"layers"' in earlier):
        raise FileExistsError(f"{path} is no plan, so it is not overwritten. Choose another name, or remove it.")
    storage.write_text(file, text)
