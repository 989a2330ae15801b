"""Replays journals on tensors that now have memory, in the order of the construction and with its random numbers."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_mp.comm.group import Group
from lightning_mp.layers.journal import Edit, Journal, Lazy, View, evaluate, laid_out
from lightning_mp.tensor import heap
from lightning_mp.tensor.sharded import local_tensor, whole


@dataclass(eq=False)
class Target:
    """A tensor that needs values."""

    name: str
    tensor: Tensor
    view: View  # the place that it had in its meta storage
    journal: Journal
    edits: list[Edit]  # those that still matter
    loaded_at: float  # when a file overwrites it, so that nothing earlier matters; -1 if none does


class Event(NamedTuple):
    """Calls that each start from the same random state: a layer's, and those of its deep copies."""

    serial: int
    calls: list[Callable[[], None]]
    generators: Sequence[torch.Generator] = ()  # that they draw from, beside the global one


def blank(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Filled with a mark: NaN, or an integer that nobody chooses."""
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    tensor.view(-1).view(torch.uint8).fill_(0xFF if dtype.is_floating_point or dtype.is_complex else 0x7B)
    return tensor


def is_blank(tensor: Tensor) -> bool:
    local = local_tensor(tensor).detach()
    if local.is_meta or not local.numel():
        return local.is_meta
    if local.is_floating_point() or local.is_complex():
        return bool(local.sum().isnan() and local.isnan().any())
    return bool((local.reshape(-1).view(torch.uint8) == 0x7B).all())


def describe(edit: Edit) -> str:
    """What must be the same on all ranks. The values of tensors need not be, since rank 0's are used."""

    def outline(argument: Any) -> str:
        return f"{argument.dtype}{tuple(argument.shape)}" if isinstance(argument, Tensor) else "*"

    arguments = tree_map_only((Tensor, Lazy, torch.Generator), outline, (edit.args, edit.kwargs))
    return f"{getattr(edit.func, '__name__', 'lost')}{arguments}"


def events_of(targets: Sequence[Target], displaced: Sequence[Edit], breaks: Sequence[int], world: Group) -> list[Event]:
    """Successive edits of one tensor make one event, unless a serial of `breaks` lies between them.

    `displaced` are the edits of tensors that are gone. They are replayed only for the random numbers that they draw.
    """
    by_serial: dict[int, dict[Target | None, Edit]] = defaultdict(dict, {serial: {} for serial in breaks})
    for target in targets:
        for edit in target.edits:
            by_serial[edit.serial][target] = edit
    for edit in displaced:
        if edit.serial not in by_serial:
            by_serial[edit.serial][None] = edit
    events = []
    for edited, group in itertools.groupby(sorted(by_serial), key=lambda serial: list(by_serial[serial])):
        run = list(group)
        calls: list[Any] = [partial(_replay, each, [by_serial[s][each] for s in run], world) for each in edited]
        arguments = tree_leaves([(edit.args, edit.kwargs) for serial in run for edit in by_serial[serial].values()])
        events.append(Event(run[0], calls, [each for each in arguments if isinstance(each, torch.Generator)]))
    return events


def run(events: Sequence[Event]) -> None:
    for event in sorted(events, key=lambda event: event.serial):
        states = [(generator, generator.get_state()) for generator in (torch.default_generator, *event.generators)]
        for call in event.calls:
            for generator, state in states:
                generator.set_state(state)
            call()


def _replay(target: Target | None, edits: list[Edit], world: Group) -> None:
    if target is None:
        for edit in edits:
            evaluate([edit], None)
        return
    tensor = target.tensor
    for lost, run in _runs(edits):
        if lost:  # a later edit may still overwrite it
            local_tensor(tensor).copy_(blank((1,), tensor.dtype)[0])
        elif tensor.is_floating_point() or tensor.is_complex() or run[0].overwrites or not is_blank(tensor):
            heap.release()
            before = None if run[0].overwrites else _storage_of(target)
            after = evaluate(run, before, partial(_from_rank_zero, world, target.name))
            tensor.copy_(target.view.on(laid_out(after, target.journal.layout)))


def _runs(edits: list[Edit]) -> Iterator[tuple[bool, list[Edit]]]:
    for lost, group in itertools.groupby(edits, key=lambda edit: edit.func is None):
        yield lost, list(group)


def _storage_of(target: Target) -> Tensor:
    layout, value = target.journal.layout, whole(target.tensor.detach(), "initialising it")
    if target.view == layout:
        return laid_out(value, layout)
    storage = laid_out(blank(layout.shape, value.dtype), layout)
    target.view.on(storage).copy_(value)
    return storage


def _from_rank_zero(world: Group, name: str, value: Tensor) -> Tensor:
    """An ordinary module starts from rank 0's weights too."""
    value = value.contiguous()
    world.broadcast_(value.view(-1).view(torch.uint8), 0, f"sending rank 0's value for {name}")
    return value
