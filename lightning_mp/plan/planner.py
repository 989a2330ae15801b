"""Turns a trace and the user's settings into a plan, by choosing the cuts that send the fewest elements."""

import difflib
import fnmatch
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from lightning_mp.plan.discovery import COMPUTED, Layer, layer_name
from lightning_mp.plan.flow import Port
from lightning_mp.plan.plan import Choice, CustomFunctionGather, OtherParameter, Plan
from lightning_mp.plan.regions import Region, choose, find_regions
from lightning_mp.plan.trace import CUSTOM_FUNCTION, Trace, Use, plain_use
from lightning_mp.plan.traffic import LATENCY, collectives
from lightning_mp.tensor.rules.channels import LEAST_CHANNELS

MIN_SHARD_SIZE = 65_536


def forced_axes(trace: Trace, overrides: Mapping[str, str]) -> dict[str, int | None]:
    """Returns the axis that the user asks to shard, or None to replicate, by weight. The last matching glob wins."""
    layers = trace.layers
    # A traced step may still show these parameters to be the weights of layers.
    matrices = [layer_name(name) for name, shape in trace.shardable.items() if len(shape) >= 2]
    styles = {layer: layer.requested for layer in layers if layer.requested and not layer.obstacle}
    for glob, style in overrides.items():
        matched = [layer for layer in layers if fnmatch.filter(layer.aliases, glob)]
        usable = [layer for layer in matched if layer.takes(style)]
        if not usable and (matched or not fnmatch.filter(matrices, glob)):
            names = [layer.name for layer in layers if not layer.obstacle]
            hint = f"Names include {difflib.get_close_matches(glob, names, 4, 0)}." if names else "There is none."
            if matched:
                name, obstacle = matched[0].name, matched[0].obstacle
                hint = f"{name} stays replicated: {obstacle}." if obstacle else f'{name} can only be cut as a "column".'
            raise ValueError(f"plan: {glob!r} matches no shardable layer. {hint}")
        styles |= dict.fromkeys(usable, style)
    axes: dict[str, int | None] = {}
    for layer, style in sorted(styles.items(), key=lambda pair: not pair[0].is_plain):  # Plain layers win a conflict.
        if axes.setdefault(layer.weight, layer.axis(style)) != layer.axis(style) and layer.is_plain:
            raise ValueError(
                f"plan: {layer.name} shares its weight with a layer that is given another cut. Name only one of them."
            )
    return axes


class _Planner:
    def __init__(self, trace: Trace, ranks: int, overrides: Mapping[str, str], min_size: int, layerwise: bool) -> None:
        self.trace, self.ranks, self.min_size, self.layerwise = trace, ranks, min_size, layerwise
        self.forced = forced_axes(trace, overrides)
        self.layers: dict[str, Layer] = {}
        for layer in sorted(
            trace.layers, key=lambda layer: (not layer.obstacle, not layer.by_features, not layer.is_table)
        ):
            # The tied layer with the strictest needs stands for the weight.
            self.layers.setdefault(layer.weight, layer)
        self.uses: dict[str, list[Use]] = defaultdict(list)
        for use in trace.uses:
            self.uses[use.weight].append(use)
        self.readers = Counter(use.x.number for use in trace.uses if self._is_large(use.weight))
        self.why_replicated: dict[str, str] = {}
        closed = {(w, d) for w, layer in self.layers.items() for d in range(len(layer.shape)) if d not in self._axes(w)}
        self.regions: list[Region] = []
        if ranks > 1 and layerwise:  # Layerwise pairs layers only within a feed-forward block.
            self.regions = list(filter(self._is_in_one_block, find_regions(trace, ranks, closed, self._is_large)[0]))
        elif ranks > 1:
            self.regions, self.why_replicated = self._find_regions(closed)
        self.chosen = choose(self.regions, self._gain)

    def _is_in_one_block(self, region: Region) -> bool:
        blocks = {self.trace.blocks.get(weight) for weight, _ in region.ports}
        return len(blocks) == 1 and None not in blocks and not region.exits and not region.obstacle

    def _find_regions(self, closed: set[Port]) -> tuple[list[Region], dict[str, str]]:
        """Calls `find_regions`. A table that is added to a layer's outputs, like a per-head bias, joins its region."""
        tables = {(table, 1) for table in self._narrow_tables()} & closed
        found = find_regions(self.trace, self.ranks, closed - tables, self._is_large)
        for region in found[0] if tables else ():
            if any(axis == self.layers[w].out_axis for w, axis in region.ports if not self.layers[w].is_table):
                closed = closed - tables.intersection(region.ports)
        return found if closed.isdisjoint(tables) else find_regions(self.trace, self.ranks, closed, self._is_large)

    def _narrow_tables(self) -> list[str]:
        """Returns the tables whose width matches no layer's, and which therefore embed no tokens."""
        widths = {len(side.span) for use in self.trace.uses for side in (use.inputs, use.outputs)}
        tables = [w for w, layer in self.layers.items() if layer.is_table and not self.uses[w] and w not in self.forced]
        return [w for w in tables if not self._obstacle(w) and self.layers[w].shape[1] not in widths]

    def _obstacle(self, weight: str) -> str | None:
        """Returns why the weight cannot be sharded at all, if there is a reason."""
        layer = self.layers[weight]
        if layer.obstacle or self.ranks == 1:
            return layer.obstacle or "there is one model-parallel rank"
        if layer.is_plain and not (self.layerwise and layer.packing > 1):
            return None
        if weight in self.trace.foreign:
            return f"it meets a {self.trace.foreign[weight]}, which may compute in its own way"
        return "layerwise=True shards only unquantised matrices and plain tables" if self.layerwise else None

    def _is_large(self, weight: str) -> bool:
        return weight in self.forced or math.prod(self.layers[weight].shape) >= self.min_size

    def _axes(self, weight: str) -> list[int]:
        """Returns the axes along which the weight may be sharded. The first wins at equal cost."""
        layer = self.layers[weight]
        if self._obstacle(weight):
            return []
        if weight in self.forced:
            return [axis for axis in [self.forced[weight]] if axis is not None]
        if layer.is_table or weight in self.trace.lookups:
            axes = [int(layer.by_features)]
        elif layer.groups is not None and layer.groups > 1:
            axes = [0] if layer.is_cut_by_groups(self.ranks) else [1]
        else:
            axes = [layer.out_axis, layer.in_axis]
        least = self.ranks * (1 if layer.groups is None else LEAST_CHANNELS)
        return [axis for axis in axes if layer.shape[axis] >= least and (weight, axis) not in self.trace.merged]

    def _cost(self, weight: str, axis: int | None, paired: bool, latency: int = LATENCY) -> float:
        """Returns the elements that a rank sends for the weight in a step, plus `latency` for each collective."""
        layer = self.layers[weight]
        uses = self.uses[weight] or ([] if layer.is_table else [plain_use(layer, -1, -1)])
        if axis is None:
            return 0
        by_groups, cost = axis == 0 and layer.is_cut_by_groups(self.ranks), 0.0
        for use in uses:
            style = "groups" if by_groups else "column" if axis == use.outputs.axis else "row"
            for number, elements in collectives(use, style, self.ranks, paired, self._readers(use)):
                cost += number * (elements + latency)
        return cost

    def _readers(self, use: Use) -> float:
        """Returns how many layers split the cost of all-reducing the input's gradient.

        A small layer that reads the same input as a large one adds nothing to that cost.
        """
        large = self.readers[use.x.number]
        return (large or 1) if self._is_large(use.weight) else math.inf if large else 1

    def _why_replicated(self, weight: str) -> str | None:
        """Returns why the weight stays replicated if it has no partner, or None if it is sharded even then."""
        if obstacle := self._obstacle(weight):
            return obstacle
        if weight in self.forced:
            return "`plan` says so" if self.forced[weight] is None else None
        if not self._is_large(weight):
            return f"fewer weights than min_shard_size={self.min_size}"
        if weight in self.why_replicated:
            return self.why_replicated[weight]
        if weight in self.trace.other_uses and not self.uses[weight] and weight not in self.trace.lookups:
            return _read_by(self.trace.other_uses[weight])
        if self.min_size and self.layers[weight].groups is not None and not self._pays(weight):
            return "its activations are larger than its weight, so a cut would send more than it saves"
        return None if self._axes(weight) else "it is too narrow for so many ranks"

    def _pays(self, weight: str) -> bool:
        """Returns whether a paired convolution sends less than data parallelism would send for its gradient."""
        sent = sum(min(math.prod(use.x.shape), math.prod(use.y.shape)) for use in self.uses[weight])
        return sent <= math.prod(self.layers[weight].shape)

    def _unpaired_axis(self, weight: str) -> int | None:
        if self._why_replicated(weight):
            return None
        return min(self._axes(weight), key=lambda axis: self._cost(weight, axis, False))

    def _gain(self, region: Region) -> float:
        """Returns the cost that is saved by sharding the region's layers as partners and not one by one."""
        if all(self._unpaired_axis(weight) is None for weight, _ in region.ports):
            return 0
        saved = sum(
            self._cost(w, self._unpaired_axis(w), False) - self._cost(w, axis, True) for w, axis in region.ports
        )
        exits = sum(each.elements / self.ranks + LATENCY * (not each.is_loss) for each in region.exits)
        return saved - exits + 1  # A region wins a tie, since it also shards the work between its layers.

    def plan(self) -> Plan:
        region_of = {weight: (region, axis) for region in self.chosen for weight, axis in region.ports}
        obstacles = {port: region.obstacle for region in self.regions for port in region.ports}
        sides = defaultdict(list)  # The names of each region's column layers (True) and row layers (False).
        for weight, (region, axis) in region_of.items():
            sides[region, axis == self.layers[weight].out_axis].append(self.layers[weight].name)
        names = {key: tuple(found) for key, found in sides.items()}  # The choices of one side all hold the same tuple.
        choices = []
        for layer in self.trace.layers:
            if layer.weight in region_of:
                region, axis = region_of[layer.weight]
                choice = self._paired_choice(layer, axis, region, names.get((region, axis != layer.out_axis), ()))
            else:
                choice = self._unpaired_choice(layer, obstacles.get((layer.weight, layer.out_axis)))
            # A stack of matrices that is tied to another may be sharded along neither of its own two axes.
            if choice.axis is not None and choice.style == "row" and choice.axis != layer.in_axis:
                choice = replace(choice, layer=replace(layer, in_axis=choice.axis))
            choices.append(choice)
        exits = [found for region in self.chosen for found in region.exits if found.elements]
        gathers = [(self.layers[found.port[0]].name, found.function, found.why) for found in exits]
        return Plan(
            self.ranks,
            choices,
            gathers,
            self.trace.parameters,
            self._custom_function_gathers(choices),
            self.layerwise,
            others=list(_other_parameters(self.trace, choices)),
            plain_functions=frozenset(self.trace.plain_functions),
        )

    def _traffic(self, layer: Layer, axis: int, paired: bool) -> int:
        """Returns the elements that a rank sends for the layer in one step."""
        if not layer.is_table:
            return round(self._cost(layer.weight, axis, paired, latency=0))
        looked_up = self.trace.lookups[layer.weight]
        return looked_up if axis == 0 else 0 if paired else looked_up // self.ranks

    def _unpaired_choice(self, layer: Layer, output_obstacle: str | None) -> Choice:
        """Returns the choice for a layer in no chosen region. `output_obstacle` says why it found no partner."""
        axis = self._unpaired_axis(layer.weight)
        if axis is None:
            return Choice(layer, self._why_replicated(layer.weight) or "")
        if layer.weight in self.forced:
            why = "`plan` says so"
        elif axis == 0 and layer.is_cut_by_groups(self.ranks):
            why = "by groups"
        elif layer.is_table:
            why = "by features" if axis else "by vocabulary"
        else:
            why = "the axis with less traffic"
        if output_obstacle and axis == layer.out_axis and not (layer.is_table or self.trace.is_guess):
            why += f"; its output is whole ({output_obstacle})"
        return Choice(layer, why, axis, layer.cut(axis, self.ranks), traffic=self._traffic(layer, axis, False))

    def _paired_choice(self, layer: Layer, axis: int, region: Region, partners: tuple[str, ...]) -> Choice:
        if partners == (self.layers[layer.weight].name,):  # A tied head is not the partner of its own table.
            partners = ()
        if layer.is_table and axis == 0:
            why = "by vocabulary"
        elif partners:
            why = f"{'feeds' if axis == layer.out_axis else 'fed by'} {_listed(partners, layer.name)}"
        elif layer.is_cut_by_groups(self.ranks):
            why = "by groups"
        else:
            why = "feeds the loss" if any(each.is_loss for each in region.exits) else "feeds itself"
        cut = region.cuts[layer.weight, axis]
        return Choice(layer, why, axis, cut, partners, True, self._traffic(layer, axis, True))

    def _custom_function_gathers(self, choices: Sequence[Choice]) -> list[CustomFunctionGather]:
        """Returns the sharded weights and outputs that are all-gathered for custom autograd Functions."""
        sharded = {c.layer.weight: c for c in choices if c.axis is not None}
        found = [
            CustomFunctionGather(name, "weight", sharded[w].layer.name)
            for name, w in self.trace.custom_function_weights
            if w in sharded
        ]
        for each in (each for region in self.regions for each in region.exits if each.why == CUSTOM_FUNCTION):
            weight, axis = each.port
            if weight in sharded and sharded[weight].axis == axis:
                found.append(CustomFunctionGather(each.function, "output", sharded[weight].layer.name))
        return list(dict.fromkeys(found))


def _read_by(function: str) -> str:
    return f"it is read by {function}, in a way that no cut is known for"


def _other_parameters(trace: Trace, choices: Sequence[Choice]) -> Iterator[OtherParameter]:
    listed = {c.layer.weight for c in choices} | {c.layer.bias for c in choices if c.style == "column"}
    computed = tuple(f"{layer.name}." for layer in trace.layers if layer.obstacle == COMPUTED)
    reasons = {name: _read_by(function) for name, function in trace.other_uses.items()}
    reasons |= {
        name: f"it is read by the custom function {function}" for function, name in trace.custom_function_weights
    }
    reasons |= dict.fromkeys(trace.lookups, "it is looked up, but is no embedding layer's weight")
    unused = "no step has yet shown it to be a layer's weight" if trace.is_guess else "the step has not used it"
    for name, shape in trace.shapes.items():
        if name not in listed:
            why = "a layer's weight is computed from it" if name.startswith(computed) else reasons.get(name, unused)
            yield OtherParameter(name, shape, trace.obstacles.get(name, why))


def _listed(names: Sequence[str], near: str) -> str:
    """Returns the first few names, without the leading modules that they have in common with `near`."""

    def short(name: str) -> str:
        parts = name.split(".")
        rest = ".".join(parts[len(os.path.commonprefix([parts[:-1], near.split(".")[:-1]])) :])
        return name if rest.isdigit() else rest

    first = list(map(short, names[:3]))
    return ", ".join([*first, "..."] if len(names) > 3 else first)


def make_plan(
    trace: Trace, ranks: int, overrides: Mapping[str, str], min_shard_size: int | None, layerwise: bool = False
) -> Plan:
    """Returns the plan for a tensor-parallel group of `ranks`. `overrides` maps globs of layer names to styles."""
    least = MIN_SHARD_SIZE if min_shard_size is None else min_shard_size
    return _Planner(trace, ranks, overrides, least, layerwise).plan()
