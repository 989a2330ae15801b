"""Compares how often the ranks have edited each sharded tensor in place.

The counts are keyed by the tensors' labels.
"""

import zlib
from collections import Counter
from collections.abc import Sequence


def checksum(counts: Counter[str]) -> int:
    """Returns a checksum that does not depend on the order of the edits."""
    return sum(zlib.crc32(label.encode(), count) for label, count in counts.items())


def first_difference(by_rank: Sequence[Counter[str]]) -> tuple[str, list[int]]:
    """Returns a label whose counts differ, and each rank's count for it."""
    label = min(label for each in by_rank for label in each if len({counts[label] for counts in by_rank}) > 1)
    return label, [counts[label] for counts in by_rank]
