"""Records the effects of calls on sharded tensors that take no collective: in-place edits and random draws.

Each rank edits and draws for its own shard only, so nothing else would show that one rank has left a call out.
"""

import zlib
from collections import Counter
from collections.abc import Sequence

from lightning_mp.comm.group import Group


class Effects:
    """A context reports to one of these. A run compares it between ranks, and a compiled graph replays it."""

    def __init__(self) -> None:
        self.edits = Counter[str]()  # by the label of the tensor
        self.call_sites: dict[str, str | None] = {}  # where a step first edited each weight
        self.has_drawn = False
        self.is_in_step = False
        self.is_in_hook = False  # In a user's hook the ranks synchronise before each draw, which a graph cannot do.

    def before_drawing(self, group: Group, graph_size: int = 0) -> None:
        """Runs before a tensor that is sharded over `group` draws. `graph_size` is given for a compiled graph."""
        self.has_drawn = True


def checksum(counts: Counter[str]) -> int:
    """Returns a checksum that does not depend on the order of the edits."""
    return sum(zlib.crc32(label.encode(), count) for label, count in counts.items())


def first_difference(by_rank: Sequence[Counter[str]]) -> tuple[str, list[int]]:
    """Returns a label whose counts differ, and each rank's count for it."""
    label = min(label for each in by_rank for label in each if len({counts[label] for counts in by_rank}) > 1)
    return label, [counts[label] for counts in by_rank]
