"""Replays edit logs on tensors that now have memory, in the order of the construction and with its random numbers."""

import itertools
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_mp._compat.dispatch import tree_map_only
from lightning_mp.comm.group import Group
from lightning_mp.init.blanks import blank, evaluate_around_blanks, has_blanks
from lightning_mp.init.counters import new_key
from lightning_mp.init.drawing import works_on_shards
from lightning_mp.init.edit_log import Edit, EditLog, Lazy, View, evaluate, laid_out
from lightning_mp.init.streams import Draw, Streams, position_of
from lightning_mp.tensor import heap
from lightning_mp.tensor.sharded import full_tensor, local_tensor


@dataclass(eq=False)
class Target:
    """A tensor that needs values."""

    name: str
    tensor: Tensor
    view: View  # the position that it had in its meta storage
    log: EditLog
    edits: list[Edit]  # the edits of the log that are to be replayed
    loaded_at: float  # the serial of its last load: -1 if it has none, and infinity if it is loaded after the replay


class Event(NamedTuple):
    """Calls that each start from the same random state: one for a layer, and one for each of its deep copies."""

    serial: int
    calls: list[Callable[[], None]]
    serials: Sequence[int]  # the serials of the edits that the calls stand for


def describe(edit: Edit) -> str:
    """Returns a text that must be equal on all ranks. It leaves out the values of tensors, since rank 0's are used."""

    def outline(argument: Any) -> str:
        return f"{argument.dtype}{tuple(argument.shape)}" if isinstance(argument, Tensor) else "*"

    arguments = tree_map_only((Tensor, Lazy, torch.Generator), outline, (edit.args, edit.kwargs))
    return f"{getattr(edit.func, '__name__', 'lost')}{arguments}"


def draws_of(edits: Sequence[Edit], world: Group) -> dict[int, Draw]:
    """Returns the draws by serial, in order. They get rank 0's positions, as a module in memory gets its weights."""
    own = {edit.serial: edit.draw for edit in sorted(edits, key=lambda edit: edit.serial) if edit.draw}
    first = world.broadcast_object([(draw.before, draw.after) for draw in own.values()], 0, "initialising")
    if len(first) != len(own):
        raise ValueError(
            "This rank initialised other layers than rank 0. On the meta device all ranks must build the same module."
        )
    return {serial: Draw(draw.generator, *positions) for (serial, draw), positions in zip(own.items(), first)}


def events_of(
    targets: Sequence[Target],
    displaced: Sequence[Edit],
    breaks: Sequence[int],
    draws: Mapping[int, Draw],
    world: Group,
    is_sharded: bool,
) -> list[Event]:
    """Groups a tensor's successive edits into one event, unless a serial of `breaks` or a new seed lies between them.

    `displaced` are the edits of tensors that are gone. They are replayed only for the random numbers that they draw.
    `is_sharded` says that the events will run under `sharded_draws`.
    """
    by_serial: dict[int, dict[Target | None, Edit]] = defaultdict(dict, {serial: {} for serial in breaks})
    for target in targets:
        for edit in target.edits:
            by_serial[edit.serial][target] = edit
    for edit in displaced:
        if edit.serial not in by_serial:
            by_serial[edit.serial][None] = edit
    seedings = [serial for (_, last), (serial, draw) in itertools.pairwise(draws.items()) if draw.before != last.after]

    def tensors_and_seed(serial: int) -> tuple[list[Target | None], int]:
        return list(by_serial[serial]), bisect(seedings, serial)

    events = []
    for (edited, _), group in itertools.groupby(sorted(by_serial), tensors_and_seed):
        serials = list(group)
        calls: list[Any] = [
            partial(_replay, each, [by_serial[serial][each] for serial in serials], world, is_sharded)
            for each in edited
        ]
        if calls:
            events.append(Event(serials[0], calls, serials))
    return events


def run(events: Sequence[Event], draws: Mapping[int, Draw], world: Group) -> None:
    """Runs the events in order, each from the random state that rank 0 would have had in an ordinary build."""
    generators = [torch.default_generator, *dict.fromkeys(draw.generator for draw in draws.values() if draw.generator)]
    own = [position_of(generator) for generator in generators]
    first = world.broadcast_object(own, 0, "initialising")
    streams = Streams(next((draw.before for draw in draws.values() if draw.generator is None), first[0]))
    for event in sorted(events, key=lambda event: event.serial):
        drawn = [draws[serial] for serial in event.serials if serial in draws]
        for call in event.calls:
            streams.enter(drawn)
            call()
        streams.leave(drawn)
    streams.finish(zip(generators, own, first))


def _replay(target: Target | None, edits: list[Edit], world: Group, is_sharded: bool) -> None:
    """Applies edits to a target: to its shard if they allow it, and otherwise to a full copy on every rank."""
    if target is None:  # the tensor is gone, so the edits only advance the generators
        for edit in edits:
            if not (is_sharded and works_on_shards(edit)):
                evaluate([edit], None)
            elif edit.draw:
                new_key(edit.draw.generator)
        return
    tensor = target.tensor
    for is_lost, group in itertools.groupby(edits, key=lambda edit: edit.is_lost):
        run = list(group)
        if is_lost:  # a later edit may still overwrite the blanks
            local_tensor(tensor).copy_(blank((1,), tensor.dtype)[0])
            continue
        if is_sharded and target.view == target.log.layout and all(map(works_on_shards, run)):
            stored = tensor.detach()
            if (after := evaluate(run, stored)) is not stored:
                tensor.copy_(after)
            continue
        heap.release()
        real = partial(_from_rank_zero, world, target.name)
        before = None if run[0].overwrites else _storage_of(target)
        if before is not None and not _was_filled(target, run[0]) and has_blanks(before, target.log.edits):
            after = evaluate_around_blanks(run, before, real)
        else:
            after = evaluate(run, before, real)
        tensor.copy_(target.view.on(laid_out(after, target.log.layout)))


def _was_filled(target: Target, edit: Edit) -> bool:
    """Returns whether the target had all its values before `edit`. Whatever looks like a blank is then a real value."""
    earlier = [each for each in target.edits if each.serial < edit.serial and (each.overwrites or each.is_lost)]
    return bool(earlier) and earlier[-1].overwrites


def _storage_of(target: Target) -> Tensor:
    """All-gathers the target, and returns it laid out as its meta storage was."""
    layout, value = target.log.layout, full_tensor(target.tensor.detach(), "initialising it")
    if target.view == layout:
        return laid_out(value, layout)
    storage = laid_out(blank(layout.shape, value.dtype), layout)
    target.view.on(storage).copy_(value)
    return storage


def _from_rank_zero(world: Group, name: str, value: Tensor) -> Tensor:
    """Broadcasts rank 0's value, since a module that is built in memory also starts from rank 0's weights."""
    value = value.contiguous()
    world.broadcast(value.view(-1).view(torch.uint8), 0, f"sending rank 0's value for {name}")
    return value
