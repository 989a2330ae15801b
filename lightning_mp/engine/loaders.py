"""Gives the ranks of a replica one stream of batches, and notices a loader that is split among them."""

from collections.abc import Iterator, Sized
from types import CodeType
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Sampler

from lightning_mp._compat.dispatch import tree_leaves
from lightning_mp._compat.notices import rank_zero_info, rank_zero_warn
from lightning_mp.comm.group import Group
from lightning_mp.engine.batch import BatchBroadcast, fingerprint
from lightning_mp.engine.samplers import split_by_replica

_REMEDY = (
    "The ranks of one replica work on the same samples, so split the data by `trainer.strategy.data_parallel_rank` "
    "and `trainer.strategy.data_parallel_size`, not by the global rank and the world size."
)
_INNER = ("sampler", "batch_sampler", "dataset")


def _parts(loader: Any) -> list[Any]:
    """The loader and the samplers and datasets inside it."""
    parts = [loader]
    for part in parts:
        attributes = getattr(part, "__dict__", {}).items()
        inner = (each for name, each in attributes if name in _INNER or isinstance(each, Sampler))
        parts += [each for each in inner if each is not None and not any(each is known for known in parts)]
    return parts


def _names(code: CodeType) -> Iterator[str]:
    """The attributes and globals that the code reads, and the variables of a launcher that it mentions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
        elif constant in ("RANK", "LOCAL_RANK"):
            yield constant


def _asks_for_a_rank(part: Any) -> bool:
    classes = [cls for cls in type(part).__mro__ if cls is not DistributedSampler]  # that has been split anew
    codes = [f.__code__ for cls in classes for f in vars(cls).values() if hasattr(f, "__code__")]
    words = ("get_rank", "global_rank", "local_rank", "RANK", "LOCAL_RANK")
    return any(
        name in words for code in [*codes, *filter(None, [getattr(part, "gi_code", None)])] for name in _names(code)
    )


def _is_stream(loader: Any) -> bool:
    return (
        isinstance(loader.dataset, IterableDataset) if isinstance(loader, DataLoader) else not isinstance(loader, Sized)
    )


def _length(loader: Any) -> int:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return 0


def warn_of_equal_streams(loaders: Any, batch: Any, replicas: Group) -> None:
    """Collective, with the first batch. No sampler can split a stream, so it must split itself."""
    found = fingerprint(batch) if any(map(_is_stream, tree_leaves(loaders))) else None
    if replicas.all_equal(found, "comparing the replicas' first batches") and found is not None:
        rank_zero_warn(
            f"All {replicas.size} replicas got the same first batch, so they seem to train on the same samples. Let "
            "the stream take its share by `trainer.strategy.data_parallel_rank` and `data_parallel_size`."
        )


class Loaders:
    def __init__(self, broadcast: BatchBroadcast, replicas: Group) -> None:
        self._broadcast, self._replicas = broadcast, replicas
        self._suspect: str | None = None  # a part of a loader that seems to depend on the rank
        self._compared: set[object] = set()
        self._has_split = False

    def inspect(self, loader: Any) -> None:
        group, parts = self._broadcast.group, _parts(loader)
        world = self._replicas.size * group.size
        for part in parts:
            if isinstance(part, DistributedSampler) and getattr(part, "num_replicas", None) == world:
                self._split_anew(part, loader)
        values = [getattr(part, "__dict__", {}).values() for part in parts]
        # Attributes that could be a rank, or a rank's share of the indices.
        small = [[v for v in each if isinstance(v, range) or (type(v) is int and 0 <= v < world)] for each in values]
        for part, *everyones in zip(parts, *group.gather_objects(small, "comparing the loaders")):
            if _asks_for_a_rank(part) or any(theirs != everyones[0] for theirs in everyones):
                self._suspect = type(part).__name__

    def _split_anew(self, sampler: DistributedSampler, loader: Any) -> None:
        replicas, batches = self._replicas, _length(loader)
        fact = f"{type(sampler).__name__} splits the data {sampler.num_replicas} ways, but there are {replicas.size}"
        if not split_by_replica(sampler, replicas.size, replicas.rank) or 1 < batches == _length(loader):
            raise ValueError(f"{fact} replicas, so samples would be lost. {_REMEDY} Or leave the sampler to Lightning.")
        if not self._has_split:
            self._has_split = True
            rank_zero_info(
                f"{fact} replicas, so it is split by replica from here on. A `len(loader)` that was taken earlier is "
                "too small: base a schedule on `trainer.estimated_stepping_batches`."
            )

    def share(self, batch: Any, source: object, is_moved: bool = False) -> Any:
        """The replica's batch. The first from each `source` is compared: differing ones may only be random.

        `is_moved` says that the caller is about to move its tensors to the device.
        """
        if source not in self._compared:
            self._compared.add(source)
            if not self._broadcast.group.all_equal(fingerprint(batch), "comparing the first batch"):
                if self._suspect:
                    raise ValueError(f"{self._suspect} gives each rank other samples, so most would be lost. {_REMEDY}")
                rank_zero_warn(
                    "The ranks of one replica loaded different batches, and all use the first rank's. That is right if "
                    f"the data is random and unseeded. If it is split by rank, samples are lost. {_REMEDY}"
                )
        return self._broadcast.batch(batch, is_moved)
