"""Finds regions: column layers and the row layers that they feed, sharded so that nothing is sent between them."""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import numpy as np

from lightning_mp.plan.flow import READ_BY_EVERY_HEAD, Exit, Flow, Port, connected
from lightning_mp.plan.trace import Trace
from lightning_mp.tensor.cut import Cut, aligned

_FEW_HEADS = "it has fewer heads that stay apart than there are ranks"


@dataclass(eq=False)
class Region:
    """Weight axes that are sharded consistently, or else the `obstacle` that prevents it."""

    ports: list[Port]
    exits: list[Exit] = field(default_factory=list)
    cuts: dict[Port, Cut] = field(default_factory=dict)
    obstacle: str | None = None


def find_regions(
    trace: Trace, ranks: int, closed: Collection[Port], is_large: Callable[[str], bool]
) -> tuple[list[Region], dict[str, str]]:
    """Returns the regions, and a reason for each weight that is best replicated. `closed` ports join no region."""
    flow = Flow(trace, ranks, closed)
    regions = _regions(flow, ranks)
    narrow = set()  # With fewer key heads than ranks, keys and values are replicated and the queries stay sharded.
    for region in regions:
        widths = {port: len(flow.ports[port]) for port in region.ports if port not in flow.sinks}
        if region.obstacle and len(widths) < len(region.ports):
            widest = max(widths.values(), default=0)
            narrow |= {port for port, width in widths.items() if width < widest}
    before = [region for region in regions if not narrow.isdisjoint(region.ports)]
    # A weight with several heads is still worth sharding, although its output is all-gathered.
    single = {port for port in narrow if len(np.unique(flow.sets[flow.ports[port].start : flow.ports[port].stop])) == 1}
    if narrow:
        flow = Flow(trace, ranks, {*closed, *narrow})
        regions = _regions(flow, ranks)
    spread = {port for region in regions if not region.obstacle for port in region.ports}
    paired, replicated = {weight for weight, _ in spread}, dict[str, str]()
    for region in before:
        if not spread.isdisjoint(region.ports):
            replicated |= {port[0]: _FEW_HEADS for port in region.ports if port in single}
    for region in regions:
        if region.obstacle and region.exits and all(each.why == READ_BY_EVERY_HEAD for each in region.exits):
            replicated |= {weight: "every head reads all its outputs" for weight, _ in set(region.ports) - flow.sinks}
    per_head = [weight for weight, source in flow.per_head.items() if is_large(source) or source in paired]
    return regions, replicated | dict.fromkeys(
        per_head, "it is applied to each head or chunk of another layer's output"
    )


def _regions(flow: Flow, ranks: int) -> list[Region]:
    """Groups the ports that have joined labels into regions."""
    ports = list(flow.ports)
    sets = {port: flow.sets[span.start : span.stop] for port, span in flow.ports.items()}
    links = [(i, j) for i, port in enumerate(ports) for j in np.unique(flow.port_numbers(sets[port]))]
    firsts = connected(np.arange(len(ports)), *np.array(links, dtype=np.int64).reshape(-1, 2).T)
    regions: dict[int, Region] = defaultdict(lambda: Region([]))
    for port, first in zip(ports, firsts):
        regions[first].ports.append(port)
    region_of = {port: region for region in regions.values() for port in region.ports}
    for each in flow.exits:
        region_of[each.port].exits.append(each)
    for region in regions.values():
        if not any(port in flow.sinks for port in region.ports) and not any(each.is_loss for each in region.exits):
            first_exit = next(iter(region.exits), None)
            region.obstacle = f"{first_exit.function}: {first_exit.why}" if first_exit else "no layer reads its output"
        elif len({weight for weight, _ in region.ports}) < len(region.ports):
            region.obstacle = "its output comes back to its input"
        else:
            region.cuts = dict(zip(region.ports, _assign_ranks([sets[port] for port in region.ports], flow, ranks)))
            if not all(cut.complete for cut in region.cuts.values()):
                region.obstacle = _FEW_HEADS
    return list(regions.values())


def _assign_ranks(sets: list[np.ndarray], flow: Flow, ranks: int) -> list[Cut]:
    """Returns a cut for each port. A set of joined labels goes to one rank, and sets of one kind are spread evenly."""
    names, places, sizes = np.unique(np.concatenate(sets), return_inverse=True, return_counts=True)
    kinds = sizes * len(flow.ports) + flow.port_numbers(names)
    owners = np.empty(len(names), dtype=np.int32)
    for kind in np.unique(kinds):
        owners[kinds == kind] = aligned(int((kinds == kind).sum()), ranks).owners
    return [Cut(part, ranks) for part in np.split(owners[places], np.cumsum([len(each) for each in sets])[:-1])]


def choose(regions: list[Region], gain: Callable[[Region], float]) -> list[Region]:
    """Returns regions with a large total gain and no weight in common. This local-ratio method is exact on a chain."""
    gains = {region: gain(region) for region in regions if not region.obstacle}
    users = defaultdict(list)
    for region in gains:
        for weight, _ in region.ports:
            users[weight].append(region)
    rivals = {r: {other for weight, _ in r.ports for other in users[weight] if other is not r} for r in gains}
    stack = []
    for region in sorted(gains, key=lambda region: len(rivals[region])):
        if gains[region] > 0:
            stack.append(region)
            for rival in rivals[region]:
                gains[rival] -= gains[region]
    chosen: set[Region] = set()
    for region in reversed(stack):
        if chosen.isdisjoint(rivals[region]):
            chosen.add(region)
    return [region for region in regions if region in chosen]
