"""A roll call finds out whether ranks are at the same point, where the user's code may have made them diverge.

Each rank announces what it is about to do, and all ranks draw the same conclusion from the answers:

- If a rank has a request, such as for a gather, all ranks serve it and then answer again.
- Ranks that are about to do the same go on in lockstep.
- Otherwise one rank goes on solo. The others answer again, and so wait for its requests.
- If no rank can go on solo, the ranks have truly diverged, which is an error.

With several replicas, the ranks first gather the answers within their replica. Across replicas they send only
summaries, which are mostly equal, so the usual roll call costs a rank the same on any number of replicas.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lightning_mp.comm.group import Group
from lightning_mp.tensor.mode import Turn
from lightning_mp.tensor.sketch import differ

_TAG = "a roll call"


class Answer(NamedTuple):
    turn: int
    among: Sequence[int]  # the ranks that must agree
    what: Any  # identifies the call; it must be equal for lockstep
    place: int = 0  # a checksum of the call site; ranks at the same site go solo at the same time
    sketches: Sequence[list[float]] = ()  # sketches of operands that need only be close
    must_go_solo: bool = False  # the call cannot run in lockstep
    in_any_order: tuple[int, int] | None = None  # checksums of the call, and of this rank's operands
    value: Any = None  # a payload for the ranks in `among`
    prefetch: str | None = None  # names the call, if it all-gathers weights over the replicas
    names: Any = None  # the rank's `News` about its tensors, which counts whatever the conclusion is


Answers = dict[int, Answer]  # by rank


def gather(mine: Answer, group: Group, first: int = 0) -> Answers:
    """Collective. Returns the answers of all ranks of `group`, numbered from `first`."""
    told = group.gather_objects((int(mine.turn), *mine[1:]), _TAG)
    return {rank: Answer(*each) for rank, each in enumerate(told, first)}


def summarise(in_replica: Answers, names: Any, world: Group) -> Answers | None:
    """Collective. Returns a few answers that lead to the same conclusion as all would, or None if all are needed.

    `names` is the part of this rank's news that concerns other replicas.
    """
    mine, replica = in_replica[world.rank], range(min(in_replica), max(in_replica) + 1)
    goes_on = mine.among == replica and going_in_lockstep(in_replica).issuperset(replica)
    details: tuple
    if goes_on:  # the other replicas need not know this one's operands
        details = None, mine.prefetch
    else:
        # A group of the mesh is named by its axis, which is the same for every replica. Any other group lists its
        # ranks.
        axes = [replica, range(world.rank % len(replica), world.size, len(replica))]
        among = axes.index(mine.among) if mine.among in axes else mine.among
        details = (
            mine.what,
            None,
            among,
            mine.place,
            mine.sketches,
            mine.must_go_solo,
            mine.in_any_order,
            mine.value,
        )
    summaries = world.distinct((names, goes_on, int(mine.turn), *details), _TAG)
    if len(summaries) == 1:  # all replicas have given the same answers
        return {rank: answer._replace(among=replica) for rank, answer in in_replica.items()}
    others, can_act = {}, False
    for rank, (their_names, goes_on, turn, what, prefetch, *_) in summaries.items():
        if their_names != names:
            return None
        others[rank] = Answer(turn, (rank,), what, prefetch=prefetch)
        can_act |= goes_on or turn == Turn.REQUEST  # then all other ranks just answer again
    return dict(sorted((others | in_replica).items())) if can_act else None


def _agree(first: Answer, other: Answer) -> bool:
    if first[:4] != other[:4] or first.must_go_solo or other.must_go_solo or len(first.sketches) != len(other.sketches):
        return False
    return not any(differ(mine, theirs) for mine, theirs in zip(first.sketches, other.sketches))


def going_in_lockstep(answers: Answers) -> set[int]:
    leaders = [each for rank, each in answers.items() if each.among[0] == rank]
    agreed = [each for each in leaders if all(r in answers and _agree(each, answers[r]) for r in each.among)]
    return {rank for each in agreed for rank in each.among}


def going_in_any_order(answers: Answers) -> set[int]:
    """Returns the ranks that make the same call on different tensors, as when each iterates over a `set`."""
    going = set[int]()
    for among in {answer.among for answer in answers.values()}:
        keys = [answers[rank].in_any_order for rank in among if answers[rank].among == among]
        calls, tensors = zip(*[key or (None, None) for key in keys])
        if len(keys) == len(among) and len(set(calls)) == 1 and len(set(tensors)) > 1:
            going.update(among)
    return going


def going_solo(answers: Answers) -> set[int]:
    """Returns the ranks that go solo. Nobody knows which has left the common path, so it guesses the first minority."""
    places: dict[tuple[int, int], list[int]] = {}
    for rank, answer in answers.items():
        if answer.turn < Turn.WAIT:
            places.setdefault((answer.turn, answer.place), []).append(rank)
    return set(places[min(places, key=lambda key: (key[0], len(places[key])))]) if places else set()
