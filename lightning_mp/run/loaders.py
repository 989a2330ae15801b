"""Gives the ranks of a replica the same batches, and rejects a loader that is split among them."""

import itertools
import weakref
from collections.abc import Callable, Sized
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset

from lightning_mp._compat.dispatch import tree_leaves
from lightning_mp._compat.notices import rank_zero_warn
from lightning_mp.comm.group import Group
from lightning_mp.run.batch import BatchBroadcast, fingerprint
from lightning_mp.run.random_state import RandomState
from lightning_mp.run.reloading import Cause, find_cause
from lightning_mp.run.samplers import REMEDY, length_of, parts_of

_SEED = (
    "If the data is only random, seed it alike on all ranks, as with `seed_everything` at the top of the script. Sort "
    "any set that it is built from, such as a vocabulary."
)
_unseeded = weakref.WeakSet[Group]()  # the replicas whose processes started with different random states


def share_random_state(replica: Group, device: torch.device) -> None:
    """Collective, at the start of a run.

    Broadcasts the first rank's random state, and notes whether the states differed.
    """
    if not replica.all_equal(fingerprint([torch.get_rng_state(), np.random.get_state()]), "sharing the random state"):
        _unseeded.add(replica)
    RandomState(device).share(replica, "sharing the random state")


def _is_stream(loader: Any) -> bool:
    return (
        isinstance(loader.dataset, IterableDataset) if isinstance(loader, DataLoader) else not isinstance(loader, Sized)
    )


def _name_of(loader: Any) -> str:
    return f"The loader of {type(getattr(loader, 'dataset', loader)).__name__}"


def warn_of_equal_streams(loaders: Any, batch: Any, replicas: Group) -> None:
    """Collective.

    Warns if all replicas get the same first batch from an iterable dataset, which no sampler can split.
    """
    found = fingerprint(batch) if any(map(_is_stream, tree_leaves(loaders))) else None
    if replicas.all_equal(found, "comparing the replicas' first batches") and found is not None:
        rank_zero_warn(
            f"All {replicas.size} replicas got the same first batch, so they seem to train on the same samples. Let "
            "the stream take its share by `trainer.strategy.data_parallel_rank` and `data_parallel_size`."
        )


class Loaders:
    """Checks the loaders and broadcasts their batches. The methods are collective within a replica."""

    def __init__(self, broadcast: BatchBroadcast, replicas: Group, may_fork: bool = True) -> None:
        self._broadcast, self._replicas, self._group, self._may_fork = broadcast, replicas, broadcast.group, may_fork
        self._unchecked: dict[int, Callable[[], Any]] = {}  # references to the loaders, by their serial numbers
        self._numbers = itertools.count()
        self._compared: set[object] = set()
        self._knows_world_size = self._may_have_split = False

    def inspect(self, loader: Any, knows_world_size: bool = False, knows_rank: bool = False) -> None:
        """Checks a loader before its first batch.

        `knows_world_size` says that the script has read the number of ranks, and so may have split the data.
        `knows_rank` says that it has read its rank, or that a launcher has put both into its environment.
        """
        self._knows_world_size, one_lacks_it = self._group.any([knows_world_size, not knows_rank], "comparing loaders")
        self._may_have_split = self._knows_world_size or not one_lacks_it or self._group not in _unseeded
        lengths = self._group.gather_objects(length_of(loader), "comparing the loaders")
        if len(set(lengths)) > 1:
            raise ValueError(f"{_name_of(loader)} has {lengths} batches on the ranks of one replica. {REMEDY} {_SEED}")
        # A stream that keeps the samples with `index % replicas == rank` would never yield on a rank beyond the
        # replicas.
        if self._knows_world_size and _is_stream(loader) and self._holds_rank(loader, beside=self._replicas.size):
            raise ValueError(f"{_name_of(loader)} has the number of replicas, but the rank of a process. {REMEDY}")
        number = next(self._numbers)
        self._unchecked[number] = lambda: loader
        with suppress(TypeError):  # a list cannot be weakly referenced
            self._unchecked[number] = weakref.ref(loader)
        self._compared.clear()

    def share(self, batch: Any, source: object, is_moved: bool = False) -> Any:
        """Returns the replica's batch. If the first batches from a `source` differ between ranks, it checks why.

        `is_moved` says that the caller is about to move the batch to the device.
        """
        if source not in self._compared:
            self._compared.add(source)
            if not self._group.all_equal(fingerprint(batch), "comparing the first batch"):
                loaders = {number: reference() for number, reference in self._unchecked.items()}
                self._unchecked.clear()
                alive = {number for number, loader in loaders.items() if loader is not None}
                for number in sorted(alive.intersection(*self._group.gather_objects(alive, "listing the loaders"))):
                    self._reject_if_split(loaders[number])
        return self._broadcast.batch(batch, is_moved)

    def _reject_if_split(self, loader: Any) -> None:
        cause = Cause.SAMPLES
        if self._may_fork:
            cause = find_cause(loader, _is_stream(loader), self._group, self._broadcast.random_state)
        if cause is Cause.NOISE or (cause is Cause.SAMPLES and self._is_drawn_subset(loader)):
            return
        if cause is Cause.SAMPLES:  # a dataset that each process has drawn at random looks like a split
            is_split = self._may_have_split or _is_stream(loader)
        else:
            is_split = cause is Cause.RANK or (self._knows_world_size and _is_stream(loader))
        if is_split or self._holds_rank(loader):
            raise ValueError(
                f"{_name_of(loader)} gives each rank other samples, so most would be lost. {REMEDY} {_SEED}"
            )
        rank_zero_warn(
            f"{_name_of(loader)} gives the ranks of one replica different batches, and all use the first rank's. That "
            f"is right if the data is random and unseeded. If it is split by rank, samples are lost. {REMEDY}"
        )

    def _is_drawn_subset(self, loader: Any) -> bool:
        """Returns whether the ranks' subsets overlap, as after an unseeded `random_split`.

        A split shares only its padding.
        """
        subsets = [part for part in parts_of(loader) if isinstance(part, Subset)]
        mine = set(map(int, subsets[0].indices)) if subsets else set[int]()
        common = mine & self._group.broadcast_object(mine, 0, tag := "comparing the subsets")
        return not self._group.any([len(common) <= 1 or (self._group.rank > 0 and common == mine)], tag)[0]

    def _holds_rank(self, loader: Any, beside: int | None = None) -> bool:
        """Returns whether the loader, its sampler or its dataset stores the global rank, and if given also `beside`."""
        rank, names = self._replicas.rank * self._group.size + self._group.rank, set[tuple[int, str]]()
        for index, part in enumerate(parts_of(loader)):
            attributes = getattr(part, "__dict__", {}).items()
            numbers = {name: int(each) for name, each in attributes if isinstance(each, int) and type(each) is not bool}
            if beside is None or beside in numbers.values():
                names |= {(index, name) for name, value in numbers.items() if value == rank}
        return bool(names.intersection(*self._group.gather_objects(names, "comparing the loaders")))
