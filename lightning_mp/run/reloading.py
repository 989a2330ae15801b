"""Tells why the ranks of a replica load different batches: the data is random, or it is split by rank.

Each rank loads a few samples twice, from the same global random state, and compares them field by field. A field that
changes is noise. One that each rank repeats, but that differs between the ranks, is other data. The loading happens in
isolated forks, so it uses up no stream and changes no state.
"""

import io
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum, auto
from itertools import islice
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from lightning_mp._compat.dispatch import tree_leaves
from lightning_mp._compat.tensors import version_of
from lightning_mp.comm.group import Group
from lightning_mp.plan.isolation import Reply, Unfinished, run_isolated
from lightning_mp.run.batch import fingerprint
from lightning_mp.run.random_state import GENERATORS, RandomState
from lightning_mp.run.samplers import parts_of

_SAMPLES, _SECONDS = 32, 30
# Extra fields: the sampler's indices, whether the loader has read its rank, and the count of in-place edits.
_INDICES, _ASKED, _EDITS = -1, -2, -3
_Fields = dict[int, list[int | None]]  # for each field of a sample, its fingerprint in each sample


class Cause(Enum):
    NOISE = auto()
    RANK = auto()  # the loader calls `dist.get_rank`, and does not give the same samples
    SAMPLES = auto()  # the datasets hold other samples, or the samplers choose other ones
    UNKNOWN = auto()  # no field repeats, or the data cannot be loaded in a fork


def find_cause(loader: Any, is_stream: bool, group: Group, random_state: RandomState) -> Cause:
    """Collective. Loads some samples again on each rank, and returns why the ranks' batches differ."""
    state = group.broadcast_bytes(random_state.dump(), 0, "loading some samples again")

    def load() -> _Fields:
        random_state.restore(io.BytesIO(state))
        return _fields(loader, is_stream)

    def load_twice(reply: Reply) -> None:
        torch.set_num_threads(1)  # a fork has no thread pool
        reply((load(), load()))

    loads: list[_Fields] = [{}, {}, {}]
    with suppress(Unfinished):
        loads[:2] = run_isolated(load_twice, _SECONDS)
        # A stream or a sampler may resume where it stopped, and then only a new fork repeats it. But a new fork also
        # repeats the draws of an unseeded generator, which would look like a split.
        values = [value for part in parts_of(loader) for value in getattr(part, "__dict__", {}).values()]
        if not any(isinstance(value, tuple(GENERATORS)) for value in values):
            loads[2] = run_isolated(load_twice, _SECONDS)[0]
    (equal, differing), (equal_anew, differing_anew) = (_compare(loads[0], other, group) for other in loads[1:])
    if is_stream and not equal and not differing:
        equal, differing = equal_anew, set() if equal_anew else differing_anew
    has_asked = group.any([_ASKED in loads[0]], "comparing some samples")[0]
    if _EDITS in differing:  # a step edited its batch in place, and so changed only the first rank's dataset
        return Cause.UNKNOWN
    differing |= differing_anew & {_INDICES}
    if has_asked and (differing or not equal):
        return Cause.RANK
    return Cause.SAMPLES if differing else Cause.NOISE if equal else Cause.UNKNOWN


def _compare(loaded: _Fields, again: _Fields, group: Group) -> tuple[set[int], set[int]]:
    """Collective. Among the fields that every rank repeats, returns those that are equal on all ranks and those that
    differ.

    A field with the same value in every sample does not count as equal, since it says nothing about the samples.
    """
    repeated = {key: values for key, values in loaded.items() if values == again.get(key)}
    first, *others = group.gather_objects(repeated, "comparing some samples")
    common = set(first).intersection(*others)
    differing = {key for key in common for other in others if _often_differ(first[key], other[key])}
    return {key for key in common - differing if len(set(first[key])) > 1}, differing


def _often_differ(first: list, other: list) -> bool:
    """Returns whether at least a quarter of the samples differ.

    Rare noise may repeat by chance, but changes few samples.
    """
    return len(first) != len(other) or 4 * sum(a != b for a, b in zip(first, other)) >= len(first)


def _fields(loader: Any, is_stream: bool) -> _Fields:
    """Fingerprints each field of a few samples. It runs in the fork, so its patch needs no undo."""
    fields: _Fields = defaultdict(list)
    get_rank = dist.get_rank

    def noting_the_call(group: Any = None) -> int:
        fields[_ASKED] = [None]
        return get_rank(group)

    dist.get_rank = noting_the_call
    edits = 0
    with suppress(Exception):
        for sample in islice(_samples(loader, is_stream, fields), _SAMPLES):
            for number, leaf in enumerate(tree_leaves(sample)):
                fields[number].append(fingerprint(leaf))
                edits += version_of(leaf) if isinstance(leaf, torch.Tensor) and not leaf.is_inference() else 0
    return {**fields, _EDITS: [edits]}


def _samples(loader: Any, is_stream: bool, fields: _Fields) -> Iterator[Any]:
    dataset: Any = loader.dataset if isinstance(loader, DataLoader) else loader
    if is_stream or dataset is loader:
        yield from dataset
        return
    sampler: Iterable = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    chosen = list(islice(sampler, len(dataset)))
    fields[_INDICES] = [fingerprint(np.sort(np.hstack(chosen)))]  # sorted, since a shuffle may be unseeded
    takes_lists = loader.batch_sampler is None and isinstance(chosen[0], list)
    for index in np.linspace(0, len(dataset) - 1, min(len(dataset), _SAMPLES), dtype=int).tolist():
        yield dataset[[index] if takes_lists else index]
