"""Gives a module that was built on the meta device its values, as slices, or names the tensors that cannot have any."""

import itertools
import math
import weakref
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn

from lightning_mp.comm.group import Group
from lightning_mp.layers import building, deferred, initialisers, replay
from lightning_mp.layers.journal import Edit, Journal, View
from lightning_mp.layers.recut import replace
from lightning_mp.layers.replay import Target
from lightning_mp.tensor import guards
from lightning_mp.tensor.collectives import Sharding
from lightning_mp.tensor.sharded import become, wrap

built_on_meta: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def _named_tensors(root: nn.Module) -> dict[str, Tensor]:
    return {
        f"{path}.{name}".lstrip("."): tensor
        for path, module in root.named_modules()
        for name, tensor in initialisers.own_tensors(module).items()
    }


def has_meta(module: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in itertools.chain(module.parameters(), module.buffers()))


@torch.no_grad()
def materialise(
    root: nn.Module,
    shardings: Mapping[str, Sharding],
    sources: Sequence[tuple[Tensor, Tensor]],
    loaded_later: Collection[str],
    world: Group,
) -> None:
    """`sources` pairs tensors with their values. Those named in `loaded_later` are left for the caller to fill."""
    guards.install()
    building.adopt(root)
    named = root.state_dict(keep_vars=True)
    given = {id(tensor) for tensor, _ in sources} | {id(named[name]) for name in loaded_later if name in named}
    targets = _targets(root, given)
    _check_ranks_agree(targets.values(), world)
    _check_none_share_memory(targets.values())
    _check_moved(targets.values())

    built_on_meta.add(root)
    cuts = {id(parameter): shardings.get(name) for name, parameter in root.named_parameters()}
    for key, target in targets.items():
        _allocate(target.tensor, cuts.get(key))
    _initialise(root, targets, world)
    initialisers.forget(root)
    for tensor, source in sources:
        tensor.copy_(source)

    certain = {key for key, target in targets.items() if key in given or _ends_with_values(target.edits)}
    unsure = targets.keys() - certain
    blanks = [name for name, t in _named_tensors(root).items() if (id(t) in unsure or t.is_meta) and replay.is_blank(t)]
    everyones = world.gather_objects(blanks, "checking the initialisation")
    if blanks := sorted({name for each in everyones for name in each}):
        raise ValueError(
            f"Nothing can initialise {some(blanks)}: its values were computed on the meta device, and so lost. "
            "Give its module a `reset_parameters()` that fills it, build it with device='cpu', or load it from a "
            "checkpoint. Code that reads other weights, as DoRA and PiSSA do, needs a module that is built in memory."
        )


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _targets(root: nn.Module, given: Collection[int]) -> dict[int, Target]:
    """The meta tensors by their ids. They record nothing from here on."""
    targets: dict[int, Target] = {}
    for name, tensor in _named_tensors(root).items():
        if tensor.is_meta and id(tensor) not in targets:
            journal = deferred.stop_recording(tensor)
            loads = [edit.serial for edit in journal.edits if edit.is_load]
            loaded_at = math.inf if id(tensor) in given else max(loads, default=-1)
            edits = [edit for edit in journal.edits if edit.serial >= loaded_at]
            targets[id(tensor)] = Target(name, tensor, View.of(tensor), journal, edits, loaded_at)
    return targets


def _check_ranks_agree(targets: Collection[Target], world: Group) -> None:
    def summary(target: Target) -> tuple:
        edits = " ".join(map(replay.describe, target.edits))
        return target.view.shape, target.loaded_at == math.inf, zlib.crc32(edits.encode())

    everyones = world.gather_objects({target.name: summary(target) for target in targets}, "comparing the edits")
    for rank, theirs in enumerate(everyones):
        if differing := sorted({name for name, _ in theirs.items() ^ everyones[0].items()}):
            raise ValueError(
                f"Ranks 0 and {rank} built, loaded or edited {some(differing)} differently. On the meta device every "
                "rank must do the same, so call `load_state_dict` and `load_weights` on all of them."
            )


def _check_none_share_memory(targets: Collection[Target]) -> None:
    first: dict[tuple[Journal, int], Target] = {}
    for target in targets:
        other = first.setdefault((target.journal, target.view.offset), target)
        if other is not target and any(isinstance(each.tensor, nn.Parameter) for each in (other, target)):
            raise ValueError(
                f"{other.name} and {target.name} share memory on the meta device, and would not afterwards. Tie them "
                "by using one Parameter for both, or part them with `.clone()`."
            )


def _check_moved(targets: Collection[Target]) -> None:
    """What was done to a tensor before it was moved to the meta device is unknown."""
    moved = [
        target.name
        for target in targets
        if target.journal.moved and target.loaded_at < 0 and not any(edit.overwrites for edit in target.edits)
    ]
    if moved and any(target.journal.random_state for target in targets):
        raise ValueError(
            f"The values of {some(moved)} were lost when it was moved to the meta device. Leave it where it was "
            "built, since the Trainer moves it. If a library moved it, build the whole module in memory."
        )
    if moved:
        rank_zero_warn(
            f"{some(moved)} came to the meta device from another one, so only `reset_parameters` and `_init_weights` "
            "can be repeated. To keep other edits too, build the module inside a `torch.device('meta')` context."
        )


def _allocate(tensor: Tensor, sharding: Sharding | None) -> None:
    blank = replay.blank(
        sharding.shape_of(tensor.shape, sharding.group.rank) if sharding else tensor.shape, tensor.dtype
    )
    if isinstance(tensor, nn.Parameter):
        replace(tensor, wrap(blank, sharding) if sharding else blank)
    else:
        become(tensor, blank)


def _initialise(root: nn.Module, targets: Mapping[int, Target], world: Group) -> None:
    fresh = [target.journal for target in targets.values() if target.loaded_at < 0]
    calls = initialisers.Initialisers(root, targets).events()
    displaced = [edit for journal in fresh for edit in _displaced_edits(journal)]
    edits = replay.events_of(list(targets.values()), displaced, [event.serial for event in calls], world)

    # The random stream starts where it stood when the first parameter that draws from it was made.
    drawing = [j for j in fresh if j.random_state and any(edit.func for edit in j.edits)]
    now = torch.get_rng_state()
    first = min(drawing, key=lambda journal: journal.born).random_state if drawing else now.numpy().tobytes()
    start = torch.frombuffer(bytearray(world.broadcast_object(first, 0, "initialising")), dtype=torch.uint8)
    torch.set_rng_state(start)
    replay.run([*edits, *calls])
    if not torch.equal(start, now):  # numbers were drawn since the construction, so the stream has moved on
        torch.set_rng_state(now)


def _displaced_edits(journal: Journal) -> Iterator[Edit]:
    for old in journal.displaced:
        yield from (edit for edit in old.edits if edit.func is not None and not edit.is_load)
        yield from _displaced_edits(old)


def _ends_with_values(edits: Sequence[Edit]) -> bool:
    """Then a NaN in it is the user's own."""
    return bool(edits) and edits[-1].overwrites and edits[-1].func is Tensor.copy_
