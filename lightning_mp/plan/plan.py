"""A plan: the cut of every layer, and the reason. It decides speed and memory, never a result."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from lightning_mp.plan.discovery import Layer
from lightning_mp.plan.printing import describe, pattern
from lightning_mp.plan.trace import Trace
from lightning_mp.tensor.cut import Cut


@dataclass(frozen=True)
class Choice:
    layer: Layer
    why: str
    axis: int | None = None
    cut: Cut | None = None
    partners: tuple[str, ...] = ()
    paired: bool = False  # its slices meet its partners', or the loss, with no collective
    traffic: int = 0  # elements that a rank contributes in a step

    @property
    def style(self) -> str:
        return "replicate" if self.axis is None else "column" if self.axis == self.layer.out_axis else "row"


class GivenWhole(NamedTuple):
    """A custom autograd Function takes the "weight" or the "output" of a sharded layer, which is gathered for it."""

    function: str
    part: str
    layer: str


class Other(NamedTuple):
    """A parameter that is no layer's weight and no sharded bias, and why it stays whole."""

    name: str
    shape: tuple[int, ...]
    why: str


@dataclass(frozen=True, eq=False, repr=False)
class Plan(Mapping[str, str]):
    """Maps each layer's name to "column", "row" or "replicate". Print it for the summary."""

    ranks: int
    choices: Sequence[Choice]
    gathers: Sequence[tuple[str, str, str]]  # a layer, a function that gathers its output, and why
    parameters: int
    given_whole: Sequence[GivenWhole] = ()
    layerwise: bool = False
    by_tokens: frozenset[str] | None = None  # under sequence parallelism, the row layers that divide their outputs so
    others: Sequence[Other] = ()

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
        """By the name of each sharded parameter."""
        found = {}
        for choice in self.choices:
            if choice.axis is not None and choice.cut is not None:
                found[choice.layer.weight] = (choice.axis, choice.cut, choice)
                if choice.style == "column" and choice.layer.bias:
                    found[choice.layer.bias] = (0, choice.cut, choice)
        return found

    def fits(self, trace: Trace, ranks: int, layerwise: bool = False) -> bool:
        """Whether it can serve as it is: for these ranks, and for the module that `trace` is of."""
        planned = {choice.layer.weight for choice in self.choices}
        obstructed = {layer.weight for layer in trace.layers if layer.obstacle}
        is_same_size = self.parameters == trace.parameters  # older files list no convolutions and no experts
        shapes = {
            name: c.layer.shape if name == c.layer.weight else (cut.size,) for name, (_, cut, c) in self.cuts().items()
        }
        return (
            (self.ranks, self.layerwise) == (ranks, layerwise)
            and (is_same_size or all(layer.weight in planned for layer in trace.layers))
            and all(name not in obstructed and trace.shardable.get(name) == shape for name, shape in shapes.items())
        )

    def save(self, path: str | os.PathLike) -> None:
        """Write it as JSON. `HybridParallelStrategy(plan=path)` follows it, and plans nothing."""
        from lightning_mp.plan import plan_file  # which builds plans, and so imports this module

        plan_file.write(self, path)

    @property
    def sharded_share(self) -> float:
        """Of all the module's weights."""
        sizes = (
            math.prod(c.layer.shape) if n == c.layer.weight else cut.size for n, (_, cut, c) in self.cuts().items()
        )
        return sum(sizes) / max(self.parameters, 1)

    def alike(self) -> list[tuple[str, Choice, int]]:
        """A name, a choice and a count for the layers that differ only in their numbers, as repeated blocks do."""
        groups = defaultdict(list)
        for choice in self.choices:
            groups[pattern(choice.layer.name), choice.layer.shape, choice.style, pattern(choice.why)].append(choice)
        return [(key[0] if len(each) > 1 else each[0].layer.name, each[0], len(each)) for key, each in groups.items()]

    def __repr__(self) -> str:
        return describe(self)
