"""Gives a module that was built on the meta device its values, as shards, or names the tensors that cannot have any."""

import itertools
import math
import weakref
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from lightning_mp._compat.notices import rank_zero_warn, some
from lightning_mp.comm.group import Group
from lightning_mp.init import blanks, building, drawing, initialisers, replay
from lightning_mp.init import tensor as deferred
from lightning_mp.init.edit_log import Edit, EditLog, View
from lightning_mp.init.replay import Target
from lightning_mp.params.reshard import replace
from lightning_mp.tensor.geometry import Geometry
from lightning_mp.tensor.placement import Shard
from lightning_mp.tensor.sharded import full_tensor, local_tensor, own_part, sharding_of, wrap
from lightning_mp.tensor.swap import become

built_on_meta: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # the modules to which `give_values` has given values


def _named_tensors(root: nn.Module) -> dict[str, Tensor]:
    return {
        f"{path}.{name}".lstrip("."): tensor
        for path, module in root.named_modules()
        for name, tensor in initialisers.own_tensors(module).items()
    }


def has_meta(module: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in itertools.chain(module.parameters(), module.buffers()))


@torch.no_grad()
def give_values(
    root: nn.Module,
    shardings: Mapping[str, Shard],
    sources: Sequence[tuple[Tensor, Tensor]],
    loaded_later: Collection[str],
    world: Group,
) -> list[str]:
    """Allocates the module's meta tensors on the CPU, as `shardings` says, and initialises them. All ranks call this.

    `sources` pairs tensors with their final values. The tensors named in `loaded_later` are left for the caller to
    fill. Returns their names, for `check_loaded`.
    """
    building.adopt(root)
    named = root.state_dict(keep_vars=True)
    given = {id(tensor) for tensor, _ in sources} | {id(named[name]) for name in loaded_later if name in named}
    targets = _targets(root, given)
    _check_ranks_agree(targets.values(), world)
    registered = {id(tensor) for tensor in (*root.parameters(), *root.buffers())}
    _check_none_share_memory([target for key, target in targets.items() if key in registered])
    _check_moved(targets.values())

    built_on_meta.add(root)
    cuts = {id(parameter): shardings.get(name) for name, parameter in root.named_parameters()}
    for key, target in targets.items():
        _allocate(target.tensor, cuts.get(key))
    uncalled = _initialise(root, targets, world)
    building.remove_notes(root)
    for tensor, source in sources:
        tensor.copy_(source)

    _check_filled(root, targets, given, world)
    for target in targets.values():
        _restore_memory_format(target)
    if names := sorted({target.name for target in uncalled if id(target.tensor) not in given and target.loaded_at < 0}):
        rank_zero_warn(
            f"The values of {some(names)} were lost on the meta device, and now come from `reset_parameters()`, which "
            "the construction did not call. If an ordinary build has other values, build it with device='cpu'. "
            "Otherwise call `reset_parameters()` in `__init__`."
        )
    left = targets.keys() - {id(tensor) for tensor, _ in sources}
    return [name for name in loaded_later if name in named and id(named[name]) in left]


def check_loaded(root: nn.Module, names: Sequence[str], state: Mapping[str, Tensor], world: Group) -> None:
    """Raises if loading `state` has left out one of the `names` that `give_values` returned. All ranks call this."""
    tensors = {
        **dict(root.named_buffers(remove_duplicate=False)),
        **dict(root.named_parameters(remove_duplicate=False)),
    }
    empty = [name for name in names if name in tensors and _is_all_blank(local_tensor(tensors[name]).detach())]
    empty = _on_any_rank(empty, world, "checking the loaded weights")
    if dropped := [name for name in empty if not blanks.marked(full_tensor(state[name])).any()]:
        raise ValueError(
            f"The checkpoint has {some(dropped)}, but the module's `load_state_dict` left it out, and on the meta "
            "device it has no other values. To keep a tensor's initial values, delete it from "
            "checkpoint['state_dict'] in `on_load_checkpoint` instead."
        )


def _on_any_rank(names: list[str], world: Group, tag: str) -> list[str]:
    return sorted({name for each in world.distinct(names, tag).values() for name in each})


def _is_all_blank(value: Tensor) -> bool:
    return value.numel() > 0 and bool(blanks.marked(value).all())


def _check_filled(root: nn.Module, targets: Mapping[int, Target], given: Collection[int], world: Group) -> None:
    def lacks_values(tensor: Tensor) -> bool:
        if (target := targets.get(id(tensor))) is None:
            return tensor.is_meta
        if id(tensor) in given or _ends_with_values(target.edits):
            return False
        return _was_only_read(target.log) or blanks.has_blanks(tensor, target.log.edits)

    named = _named_tensors(root)
    own = sorted(name for name, tensor in named.items() if lacks_values(tensor))
    if names := _on_any_rank(own, world, "checking the initialisation"):
        edits = [edit for name in names if (target := targets.get(id(named.get(name)))) for edit in target.edits]
        raise ValueError(
            f"Nothing can initialise {some(names)}: its values were computed on the meta device, and so lost. "
            f"{_remedy(root, edits)} Code that reads other weights (resizing embeddings, merging an adapter, DoRA, "
            "PiSSA) needs a module that is built in memory. You can do that once, save the result, and give it to "
            "`load_weights`."
        )


def _remedy(root: nn.Module, edits: Sequence[Edit]) -> str:
    # Moving a later edit into an initialiser is no remedy: the tensor would get random values, not the intended ones.
    if any(edit.is_lost and edit.initialiser is None for edit in edits):
        remedy = "Build the value with device='cpu', or load it from a checkpoint."
    else:
        remedy = (
            "If its module computes it, do that in a `reset_parameters()` that `__init__` calls, or build it with "
            "device='cpu'. Otherwise load it from a checkpoint."
        )
    if any("peft_config" in vars(module) for module in root.modules()):
        remedy += " Load a saved adapter with `peft.PeftModel.from_pretrained(model, folder)`."
    return remedy


def _was_only_read(log: EditLog) -> bool:
    """Returns whether an initialiser only updated it, as `steps.add_(1)` does. Run again, that would hide blanks."""
    reads = all(not edit.is_lost and not edit.writes for edit in log.edits)
    return reads and not log.moved and any(edit.initialiser for edit in log.edits)


def _targets(root: nn.Module, given: Collection[int]) -> dict[int, Target]:
    """Stops recording the meta tensors, and returns them by their ids. Those in `given` are loaded after the replay."""
    targets: dict[int, Target] = {}
    for name, tensor in _named_tensors(root).items():
        if tensor.is_meta and id(tensor) not in targets:
            log = deferred.stop_recording(tensor)
            loads = [edit.serial for edit in log.edits if edit.is_load]
            loaded_at = math.inf if id(tensor) in given else max(loads, default=-1)
            edits = [edit for edit in log.edits if edit.serial >= loaded_at]
            targets[id(tensor)] = Target(name, tensor, View.of(tensor), log, edits, loaded_at)
    return targets


def _check_ranks_agree(targets: Collection[Target], world: Group) -> None:
    def summary(target: Target) -> tuple:
        edits = " ".join(map(replay.describe, target.edits))
        return target.view.shape, target.loaded_at == math.inf, zlib.crc32(edits.encode())

    by_rank = world.distinct(sorted((target.name, summary(target)) for target in targets), "comparing the edits")
    for rank, theirs in by_rank.items():
        if differing := sorted({name for name, _ in set(theirs) ^ set(by_rank[0])}):
            raise ValueError(
                f"Ranks 0 and {rank} built, loaded or edited {some(differing)} differently. On the meta device every "
                "rank must do the same, so call `load_state_dict` and `load_weights` on all of them."
            )


def _check_none_share_memory(targets: Collection[Target]) -> None:
    first: dict[tuple[EditLog, int], Target] = {}
    for target in targets:
        other = first.setdefault((target.log, target.view.offset), target)
        if other is not target and any(isinstance(each.tensor, nn.Parameter) for each in (other, target)):
            raise ValueError(
                f"{other.name} and {target.name} share memory on the meta device, and would not afterwards. Tie them "
                "by using one Parameter for both, or separate them with `.clone()`."
            )


def _check_moved(targets: Collection[Target]) -> None:
    """Raises or warns if tensors were moved to the meta device, since their earlier edits are unknown."""
    moved = [
        target.name
        for target in targets
        if target.log.moved and target.loaded_at < 0 and not any(edit.overwrites for edit in target.edits)
    ]
    if moved and any(target.log.built_on_meta for target in targets):
        raise ValueError(
            f"The values of {some(moved)} were lost when it was moved to the meta device, or pickled there. Leave it "
            "where it was built, since the Trainer moves it. If a library did this, build the whole module in memory."
        )
    if moved:
        rank_zero_warn(
            f"{some(moved)} came to the meta device from another one, so only `reset_parameters` and `_init_weights` "
            "can be repeated. To keep other edits too, build the module inside a `torch.device('meta')` context."
        )


def _allocate(tensor: Tensor, sharding: Shard | None) -> None:
    blank = blanks.blank(
        sharding.shape_of(tensor.shape, sharding.group.rank) if sharding else tensor.shape, tensor.dtype
    )
    if isinstance(tensor, nn.Parameter):
        replace(tensor, wrap(blank, sharding) if sharding else blank)
    else:
        become(tensor, blank)


def _restore_memory_format(target: Target) -> None:
    """Restores strides such as channels-last. This follows the initialisers, which draw in memory order."""
    tensor, geometry = target.tensor, Geometry(torch.Size(target.view.shape), target.view.stride, 0)
    if tensor.shape != geometry.shape or not geometry.is_dense():
        return
    like, sharding, local = geometry.blank(tensor.dtype), sharding_of(tensor), local_tensor(tensor)
    if like.stride() == like.new_empty(like.shape).stride():
        return
    strides = (like if sharding is None else own_part(like, sharding)).stride()
    local.data = local.new_empty_strided(local.shape, strides).copy_(local)


def _initialise(root: nn.Module, targets: Mapping[int, Target], world: Group) -> list[Target]:
    """Replays the edits and initialisers. Returns the targets that relied on an uncalled `reset_parameters`."""
    fresh = [target.log for target in targets.values() if target.loaded_at < 0]
    displaced = [edit for log in fresh for edit in _displaced_edits(log)]
    draws = replay.draws_of([*displaced, *(edit for target in targets.values() for edit in target.edits)], world)
    found = initialisers.Initialisers(root, targets)
    calls = list(found.events.values())
    drawn = [target for target in targets.values() if target.loaded_at < 0 or any(edit.draw for edit in target.edits)]
    is_sharded = sum(target.tensor.numel() for target in drawn) > drawing.MOST_DRAWN_IN_FULL
    breaks = [event.serial for event in calls]
    edits = replay.events_of(list(targets.values()), displaced, breaks, draws, world, is_sharded)
    with drawing.sharded_draws() if is_sharded else nullcontext():
        replay.run([*edits, *calls], draws, world)
    return found.uncalled


def _displaced_edits(log: EditLog) -> Iterator[Edit]:
    for old in log.displaced:
        yield from (edit for edit in old.edits if not edit.is_lost and not edit.is_load)
        yield from _displaced_edits(old)


def _ends_with_values(edits: Sequence[Edit]) -> bool:
    """Returns whether the last edit copies in all values. Any NaN in the tensor is then the user's, and no blank."""
    return bool(edits) and edits[-1].overwrites and edits[-1].func is Tensor.copy_
