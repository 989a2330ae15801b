"""Changes a `DistributedSampler` that the user has made for all processes, so that it splits the data by replica."""

import copy
import io
import math
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler, Sampler

from lightning_mp._compat.dispatch import tree_leaves
from lightning_mp.run.random_state import GENERATORS, RandomState

_CHANGED_BY_DRAWING = (list, dict, set, np.ndarray, torch.Tensor, *GENERATORS)
_INNER = ("sampler", "batch_sampler", "dataset")
REMEDY = (
    "The ranks of one replica work on the same samples, so split the data by `trainer.strategy.data_parallel_rank` "
    "and `trainer.strategy.data_parallel_size`, not by the global rank and the world size."
)


def parts_of(loader: Any) -> list[Any]:
    """Returns the loader and the samplers and datasets inside it."""
    parts = [loader]
    for part in parts:
        attributes = getattr(part, "__dict__", {}).items()
        inner = (each for name, each in attributes if name in _INNER or isinstance(each, Sampler))
        parts += [each for each in inner if each is not None and not any(each is known for known in parts)]
    return parts


def length_of(loader: Any) -> int:
    """Returns the loader's length, or 0 if it has none."""
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return 0


def rank_of_replica(ways: int | None, rank: int | None, replicas: int, processes: int, global_rank: int) -> int | None:
    """Corrects the rank in `DistributedSampler(data, trainer.world_size, trainer.global_rank)`."""
    return global_rank * replicas // processes if ways == replicas and rank in (None, global_rank) else rank


def samplers_for(processes: int, loader: Any) -> list[DistributedSampler]:
    """Returns the loader's samplers that split the data by process."""
    samplers = [part for part in parts_of(loader) if isinstance(part, DistributedSampler)]
    return [each for each in samplers if getattr(each, "num_replicas", None) == processes]


def split_by_replica(loader: Any, sampler: DistributedSampler, replicas: int, replica: int) -> None:
    """Makes one of the loader's samplers split by replica, in place. Raises if it cannot."""
    ways, batches = sampler.num_replicas, length_of(loader)
    if not _split(sampler, replicas, replica) or 1 < batches == length_of(loader):
        raise ValueError(
            f"{type(sampler).__name__} splits the data {ways} ways, but there are {replicas} replicas, so samples "
            f"would be lost. {REMEDY} Or leave the sampler to Lightning."
        )


def _split(sampler: DistributedSampler, replicas: int, replica: int) -> bool:
    """Changes the sampler's rank and size. Returns False for a subclass that computed its indices at construction."""
    try:
        before, after = _share(sampler, sampler.num_replicas), _share(sampler, replicas)
        changes = {"num_replicas": replicas, "rank": replica, "num_samples": after, "total_size": after * replicas}
        can_split = sampler.num_samples == before and (
            type(sampler) is DistributedSampler or before == after or _gives_more(sampler, changes)
        )
    except Exception:  # the subclass's own code fails with the new values
        return False
    if can_split:
        vars(sampler).update(changes)
    return can_split


def _share(sampler: DistributedSampler, ranks: int) -> int:
    size = len(sampler.dataset)  # type: ignore[arg-type]
    return size // ranks if getattr(sampler, "drop_last", False) else math.ceil(size / ranks)


def _gives_more(sampler: DistributedSampler, changes: dict[str, int]) -> bool:
    """Returns whether the changes take effect.

    A resumed sampler may be empty, and an endless one gives more distinct indices.
    """
    before, after = _draw(sampler, {}), _draw(sampler, changes)
    return not before or len(after) > len(before) or len(set(after)) > len(set(before))


def _draw(sampler: DistributedSampler, changes: dict[str, int]) -> list[int]:
    """Returns the indices of a changed copy of the sampler, and leaves all state as it was."""
    twin, state = copy.copy(sampler), RandomState(torch.device("cpu"))
    own = {name: value for name, value in vars(twin).items() if isinstance(value, _CHANGED_BY_DRAWING)}
    vars(twin).update(copy.deepcopy(own, {id(sampler.dataset): sampler.dataset}), **changes)
    saved = state.dump()
    try:
        return tree_leaves(list(islice(twin, len(sampler.dataset))))  # type: ignore[arg-type]
    finally:
        state.restore(io.BytesIO(saved))
