"""Sends the slices of one tensor to one rank."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_mp.comm.group import Group
from lightning_mp.params.fsdp.transfers import Route
from lightning_mp.tensor import mirrors
from lightning_mp.tensor.context import context_of
from lightning_mp.tensor.records import Record
from lightning_mp.tensor.redistribute import send_slices
from lightning_mp.tensor.sharded import distrust_version


def send_named(
    record: Record | None, members: Sequence[int], receiver: int, order: tuple[int, ...] | None, everyone: Group
) -> Tensor | None:
    """Collective over `everyone`, of which the `members` share the tensor. None also if one of them lacks its slice."""
    local, tag = None if record is None else record.find(), f"sending a tensor to rank {receiver}"
    if record is None or local is None:
        everyone.gather_objects(((), 0), tag)
        return None
    group = record.sharding.group
    counts = context_of(group).edits if group is group.of_mesh.mesh().model else None
    edits = counts[record.label] if counts else 0
    everyones = everyone.gather_objects((members, edits), tag)
    if receiver not in members or any(everyones[rank][0] != members for rank in members):
        return None
    if any(everyones[rank][1] != edits for rank in members):
        group.health.fail(
            f"{record.label} is read when only some ranks have edited their slices of it. Go through the weights in "
            "the same order on all ranks, and not in that of a `set`."
        )
    mirrors.flush(local)
    with group.steady():  # on all ranks alike, though one may be inside a step and another not
        return send_slices(local, record.sharding, members.index(receiver), order, tag)


@torch.inference_mode(False)
def mirror_named(
    record: Record | None,
    members: Sequence[int],
    holder: int,
    copy: Tensor | None,
    strides: tuple[int, ...],
    everyone: Group,
) -> None:
    """Collective over `everyone`. The `members` open a mirror, and that of `holder` has the memory of its `copy`."""
    local = None if record is None else record.find()
    everyones = everyone.gather_objects(() if local is None else members, f"following a copy on rank {holder}")
    if record is None or local is None or holder not in members or any(everyones[rank] != members for rank in members):
        return
    sharding, key = record.sharding, mirrors.key_of(local, record.sharding)
    copy = local.new_empty_strided(sharding.shape_of(local.shape), strides) if copy is None else copy
    mirrors.flush(local)
    distrust_version(local)
    mirror = mirrors.Mirror(local, sharding, record.label, copy)
    with sharding.group.steady():
        mirror.open(None if mirrors.find(local, key) else key, owns_memory=True).gather()


def gather_named(record: Record | None, dtype: torch.dtype | None, everyone: Group) -> Tensor | None:
    """Collective. Each replica's slice of a divided tensor, or None if a rank lacks its share."""
    local = None if record is None else record.find()
    if everyone.any([local is None], "looking for a divided tensor")[0]:
        return None
    assert record is not None and local is not None
    mirrors.flush(local)
    with everyone.of_mesh.mesh().data.steady():
        return Route(local.shape, record.sharding, record.label).start_gathering(local, dtype)()
