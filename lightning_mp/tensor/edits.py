"""Compares how often ranks have edited each tensor. The counts are by the tensors' labels."""

import zlib
from collections import Counter
from collections.abc import Sequence


def checksum(counts: Counter[str]) -> int:
    """The order of the edits does not matter."""
    return sum(zlib.crc32(label.encode(), count) for label, count in counts.items())


def first_difference(everyones: Sequence[Counter[str]]) -> tuple[str, list[int]]:
    """A label whose counts differ, and each rank's count."""
    label = min(label for each in everyones for label in each if len({counts[label] for counts in everyones}) > 1)
    return label, [counts[label] for counts in everyones]
