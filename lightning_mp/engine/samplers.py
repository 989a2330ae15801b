"""A `DistributedSampler` that the user has made for all processes is split by replica instead."""

import copy
import io
import math
from itertools import islice

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from lightning_mp._compat.dispatch import tree_leaves
from lightning_mp.engine.random_state import GENERATORS, RandomState

_CHANGED_BY_DRAWING = (list, dict, set, np.ndarray, torch.Tensor, *GENERATORS)


def split_by_replica(sampler: DistributedSampler, replicas: int, replica: int) -> bool:
    """In place. Not if it is of a subclass that has worked out its share from the ranks once and for all."""
    try:
        before, after = _share(sampler, sampler.num_replicas), _share(sampler, replicas)
        changes = {"num_replicas": replicas, "rank": replica, "num_samples": after, "total_size": after * replicas}
        can_split = sampler.num_samples == before and (
            type(sampler) is DistributedSampler or before == after or _gives_more(sampler, changes)
        )
    except Exception:  # its own code cannot do with the changes
        return False
    if can_split:
        vars(sampler).update(changes)
    return can_split


def _share(sampler: DistributedSampler, ranks: int) -> int:
    size = len(sampler.dataset)  # type: ignore[arg-type]
    return size // ranks if getattr(sampler, "drop_last", False) else math.ceil(size / ranks)


def _gives_more(sampler: DistributedSampler, changes: dict[str, int]) -> bool:
    """One that resumes may have no indices left. One without an end gives as many, but more different ones."""
    before, after = _draw(sampler, {}), _draw(sampler, changes)
    return not before or len(after) > len(before) or len(set(after)) > len(set(before))


def _draw(sampler: DistributedSampler, changes: dict[str, int]) -> list[int]:
    """The indices of a copy, so that no state changes."""
    twin, state = copy.copy(sampler), RandomState(torch.device("cpu"))
    own = {name: value for name, value in vars(twin).items() if isinstance(value, _CHANGED_BY_DRAWING)}
    vars(twin).update(copy.deepcopy(own, {id(sampler.dataset): sampler.dataset}), **changes)
    saved = state.dump()
    try:
        return tree_leaves(list(islice(twin, len(sampler.dataset))))  # type: ignore[arg-type]
    finally:
        state.restore(io.BytesIO(saved))
