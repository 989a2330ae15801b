"""The collectives by which all ranks serve a solo rank's requests for a tensor."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_mp.comm.group import Group
from lightning_mp.params.fsdp.transfers import Route
from lightning_mp.tensor import mirrors
from lightning_mp.tensor.context import context_of
from lightning_mp.tensor.records import Record
from lightning_mp.tensor.redistribute import gather
from lightning_mp.tensor.sharded import distrust_version


def send_named(
    record: Record | None, members: Sequence[int], receiver: int, order: tuple[int, ...] | None, everyone: Group
) -> Tensor | None:
    """Collective over `everyone`. Gathers a tensor from the ranks in `members`, which hold its shards, on `receiver`.

    Returns None on the other ranks, and also if a member no longer has its shard.
    """
    local, tag = None if record is None else record.find(), f"sending a tensor to rank {receiver}"
    if record is None or local is None:
        everyone.gather_objects(((), 0), tag)
        return None
    group = record.sharding.group
    effects = context_of(group).effects if group is group.of_mesh.mesh().model else None
    edits = 0 if effects is None else effects.edits[record.label]
    by_rank = everyone.gather_objects((members, edits), tag)
    if receiver not in members or any(by_rank[rank][0] != members for rank in members):
        return None
    if any(by_rank[rank][1] != edits for rank in members):
        group.health.fail(
            f"{record.label} is read when only some ranks have edited their shards of it. Go through the weights in "
            "the same order on all ranks, and not in that of a `set`."
        )
    mirrors.flush(local)
    with group.steady():  # all ranks must agree on this, though one may be in a step
        return gather(local, record.sharding, tag, members.index(receiver), order)


@torch.inference_mode(False)
def mirror_named(
    record: Record | None,
    members: Sequence[int],
    holder: int,
    copy: Tensor | None,
    strides: tuple[int, ...],
    everyone: Group,
) -> None:
    """Collective over `everyone`. The `members` open a mirror of a tensor. On `holder` it uses the memory of `copy`."""
    local = None if record is None else record.find()
    by_rank = everyone.gather_objects(() if local is None else members, f"following a copy on rank {holder}")
    if record is None or local is None or holder not in members or any(by_rank[rank] != members for rank in members):
        return
    sharding, key = record.sharding, mirrors.key_of(local, record.sharding)
    copy = local.new_empty_strided(sharding.shape_of(local.shape), strides) if copy is None else copy
    mirrors.flush(local)
    distrust_version(local)
    mirror = mirrors.Mirror(local, sharding, record.label, copy)
    with sharding.group.steady():
        mirror.open(None if mirrors.find(local, key) else key, owns_memory=True).gather()


def gather_named(record: Record | None, dtype: torch.dtype | None, everyone: Group) -> Tensor | None:
    """Collective. All-gathers an FSDP-sharded tensor across the replicas. Returns None if a rank lacks its shard."""
    local = None if record is None else record.find()
    if everyone.any([local is None], "looking for an FSDP-sharded tensor")[0]:
        return None
    assert record is not None and local is not None
    mirrors.flush(local)
    with everyone.of_mesh.mesh().data.steady():
        return Route(local.shape, record.sharding, record.label).start_gathering(local, dtype)()
