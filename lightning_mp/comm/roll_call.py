"""Lets ranks find out whether they are at the same point, where the user's code may have led them apart.

Each rank says what it is about to do, and all draw the same conclusion from the answers:

1. An errand comes first. All ranks help with it, and then answer again.
2. Ranks that are about to do the same go on together.
3. Otherwise one of them goes on alone, and the others answer again, which makes them wait for it.
4. If none of them can, they truly disagree.

Where several replicas take part, the ranks first gather the answers within their replica. Across replicas they send
only summaries, which are mostly equal, so the usual roll call costs a rank the same on any number of replicas.
"""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from lightning_mp.comm.group import Group

_TAG = "a roll call"


class Turn(IntEnum):
    """Of ranks that disagree, the one with the lowest goes first. So what is to be read does not change meanwhile."""

    ERRAND = 0
    READ = 1
    GRADIENT = 2  # it changes gradients
    EDIT = 3  # of a tensor that training does not use
    EDIT_OF_WEIGHTS = 4  # it will be refused
    WAIT = 5  # it is impossible alone


class Answer(NamedTuple):
    turn: int
    among: Sequence[int]  # the ranks that must agree
    what: Any  # those that go on together have the same
    place: int = 0  # a checksum of the stack. Ranks at one place go alone side by side.
    sketches: Sequence[list[float]] = ()  # of values that need only be close
    is_apart: bool = False  # it cannot be done together
    in_any_order: tuple[int, int] | None = None  # checksums of the call, and of which tensors this rank gives it
    value: Any = None  # for the ranks `among` to read
    prefetch: str | None = None  # names a call that gathers weights from the replicas, if it is one
    names: Any = None  # the rank's news of its sharded tensors, which counts whatever the conclusion is


Answers = dict[int, Answer]  # by rank


def gather(mine: Answer, group: Group, first: int = 0) -> Answers:
    """Collective. The answers of all ranks of `group`, which are numbered from `first`."""
    told = group.gather_objects((int(mine.turn), *mine[1:]), _TAG)
    return {rank: Answer(*each) for rank, each in enumerate(told, first)}


def summarise(in_replica: Answers, names: Any, world: Group) -> Answers | None:
    """Collective. A few answers that lead this rank to the same conclusion as all would, or None if it needs all.

    `names` is the part of this rank's news that concerns other replicas.
    """
    mine, replica = in_replica[world.rank], range(min(in_replica), max(in_replica) + 1)
    goes_on = mine.among == replica and going_together(in_replica).issuperset(replica)
    details: tuple
    if goes_on:  # the other replicas need not know its inputs and values
        details = None, mine.prefetch
    else:
        # A group of the mesh goes by its axis, which is the same for every replica. Any other lists its ranks.
        axes = [replica, range(world.rank % len(replica), world.size, len(replica))]
        among = axes.index(mine.among) if mine.among in axes else mine.among
        details = (
            mine.what,
            None,
            among,
            mine.place,
            mine.sketches,
            mine.is_apart,
            mine.in_any_order,
            mine.value,
        )
    summaries = world.distinct((names, goes_on, int(mine.turn), *details), _TAG)
    if len(summaries) == 1:  # each replica is a copy of this one
        return {rank: answer._replace(among=replica) for rank, answer in in_replica.items()}
    others, can_act = {}, False
    for rank, (their_names, goes_on, turn, what, prefetch, *_) in summaries.items():
        if their_names != names:
            return None
        others[rank] = Answer(turn, (rank,), what, prefetch=prefetch)
        can_act |= goes_on or turn == Turn.ERRAND  # then all other ranks just answer again
    return dict(sorted((others | in_replica).items())) if can_act else None


def _agree(first: Answer, other: Answer) -> bool:
    if first[:4] != other[:4] or first.is_apart or other.is_apart or len(first.sketches) != len(other.sketches):
        return False
    return not any(differ(mine, theirs) for mine, theirs in zip(first.sketches, other.sketches))


def distance(first: Sequence[float], other: Sequence[float]) -> float:
    """Relative to their size. It is 0 if neither is finite, and NaN if only one is."""
    sizes = math.hypot(*first), math.hypot(*other)
    if first == other or not any(map(math.isfinite, sizes)):
        return 0.0
    return math.dist(first, other) / max(sizes) if all(map(math.isfinite, sizes)) else math.nan


def differ(first: list[float], other: list[float]) -> bool:
    """Of two ranks' sketches of a tensor, each followed by the distance that rounding can explain."""
    return not distance(first[:-1], other[:-1]) <= first[-1]


def going_together(answers: Answers) -> set[int]:
    leaders = [each for rank, each in answers.items() if each.among[0] == rank]
    agreed = [each for each in leaders if all(r in answers and _agree(each, answers[r]) for r in each.among)]
    return {rank for each in agreed for rank in each.among}


def going_in_any_order(answers: Answers) -> set[int]:
    """Ranks that make one call for different tensors, as when each goes through a `set` of them in its own order."""
    going = set[int]()
    for among in {answer.among for answer in answers.values()}:
        keys = [answers[rank].in_any_order for rank in among if answers[rank].among == among]
        calls, tensors = zip(*[key or (None, None) for key in keys])
        if len(keys) == len(among) and len(set(calls)) == 1 and len(set(tensors)) > 1:
            going.update(among)
    return going


def going_alone(answers: Answers) -> set[int]:
    """Nobody knows which rank has left the common path. It is usually in the minority, and usually the first."""
    places: dict[tuple[int, int], list[int]] = {}
    for rank, answer in answers.items():
        if answer.turn < Turn.WAIT:
            places.setdefault((answer.turn, answer.place), []).append(rank)
    return set(places[min(places, key=lambda key: (key[0], len(places[key])))]) if places else set()
