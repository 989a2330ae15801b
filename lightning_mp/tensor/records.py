"""A record gives a sharded tensor a name that is the same on all ranks. It belongs to the memory, so views share it."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from lightning_mp._compat.tensors import has_storage
from lightning_mp.tensor import mirrors
from lightning_mp.tensor.placement import Shard
from lightning_mp.tensor.sharded import ShardedTensor, base_of

RECORDS = "_lightning_mp_names"  # an attribute of a shard's storage, so that the records end with it


@dataclass(eq=False)
class Record:
    name: str
    label: str
    find: mirrors.Alias  # returns the local shard while it exists
    sharding: Shard
    is_owned: bool  # whether it is a weight or optimizer state, which all ranks hold
    # Returns the leaf tensor, whose gradient a rank may ask for.
    leaf: Callable[[], ShardedTensor | None] = lambda: None
    holders: dict[int, weakref.ref] = field(default_factory=dict)  # this rank's tensors that share the memory
    dropped_by: set[int] = field(default_factory=set)  # the ranks that have reported that they hold none any more


def key_of(tensor: ShardedTensor) -> tuple:
    """Returns the key of a tensor's record: where its root lies in the storage."""
    root = tensor.as_lineage().root
    return root.sharding.group.handle, root.offset, root.shape, root.strides


def records_in(tensor: ShardedTensor) -> dict[tuple, Record]:
    return vars(tensor.local.untyped_storage()).setdefault(RECORDS, {}) if has_storage(tensor.local) else {}


def record_of(tensor: Any) -> Record | None:
    base = base_of(tensor)
    return records_in(base).get(key_of(base))
