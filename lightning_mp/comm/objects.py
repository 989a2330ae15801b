"""Collectives on flags, bytes and picklable objects. They run on the hosts, and build on two collectives of bytes."""

import itertools
import pickle
import struct
from abc import ABC, abstractmethod
from collections.abc import Sequence
from hashlib import sha256
from typing import Any

_FIRST_BROADCAST, _FIRST_GATHER = 16 << 10, 256  # bytes of an object that travel with its length, in one collective


class ObjectCollectives(ABC):
    """The part of a `Group` that moves objects."""

    rank: int
    size: int

    @abstractmethod
    def broadcast_buffer(self, buffer: bytearray | memoryview, source: int, tag: str) -> None:
        """Broadcasts in place. All ranks must give buffers of the same length."""

    @abstractmethod
    def _gather_bytes(self, mine: bytes, tag: str, counts: list[int] | None = None) -> bytes:
        """Returns all ranks' bytes, concatenated. Without `counts`, all ranks must have equally many."""

    def barrier(self, tag: str) -> None:
        self.any([False], tag)

    def any(self, flags: Sequence[bool], tag: str) -> list[bool]:
        """Returns for each flag whether any rank has set it."""
        if self.size == 1:
            return list(flags)
        gathered = self._gather_bytes(bytes(map(bool, flags)), tag)
        return [1 in gathered[column :: len(flags)] for column in range(len(flags))]

    def broadcast_bytes(self, payload: bytes, source: int, tag: str) -> bytes:
        """Returns the payload of rank `source`, whose length the other ranks need not know."""
        if self.size == 1:
            return payload
        first = _with_length(payload if self.rank == source else b"", _FIRST_BROADCAST)
        self.broadcast_buffer(first, source, tag)
        length = int.from_bytes(first[:8], "little")
        rest = bytearray(payload[_FIRST_BROADCAST:] if self.rank == source else max(length - _FIRST_BROADCAST, 0))
        if rest:
            self.broadcast_buffer(rest, source, tag)
        return bytes(first[8 : 8 + length] + rest)

    def broadcast_object(self, value: Any, source: int, tag: str) -> Any:
        if self.rank != source:
            return pickle.loads(self.broadcast_bytes(b"", source, tag))
        if self.size > 1:
            self.broadcast_bytes(pickle.dumps(value), source, tag)
        return value

    def gather_objects(self, value: Any, tag: str) -> list[Any]:
        """Returns each rank's value. The entries of ranks with equal values are the same object."""
        values, firsts = self._gather_distinct(value, tag)
        return [values[0]] * self.size if len(values) == 1 else [values[first] for first in firsts]

    def distinct(self, value: Any, tag: str) -> dict[int, Any]:
        """Returns the different values that the ranks have, each keyed by the first rank that has it.

        The cost grows with the number of different values, not of ranks. Values are compared by their pickles, so equal
        ones may appear twice. Sort a set first, since its order differs between processes.
        """
        return self._gather_distinct(value, tag)[0]

    def all_equal(self, value: Any, tag: str) -> bool:
        """Returns whether all ranks' values have the same pickle, as equal numbers and strings do."""
        mine = sha256(pickle.dumps(value)).digest()
        return self.size == 1 or self._gather_bytes(mine, tag) == mine * self.size

    def _gather_distinct(self, value: Any, tag: str) -> tuple[dict[int, Any], Sequence[int]]:
        """Returns what `distinct` does and, if the values differ, for each rank the first rank with its value."""
        if self.size == 1:
            return {0: value}, ()
        payload = pickle.dumps(value)
        is_long = len(payload) > _FIRST_GATHER  # then its hash travels first, and only one rank sends the value
        mine = len(payload).to_bytes(8, "little") + (sha256(payload).digest() if is_long else payload)
        mine = mine.ljust(8 + _FIRST_GATHER)
        gathered = self._gather_bytes(mine, tag)
        if gathered == mine * self.size:
            return {0: pickle.loads(payload)}, ()
        first_with: dict[bytes, int] = {}
        records = struct.unpack(f"{len(mine)}s" * self.size, gathered)
        firsts = list(map(first_with.setdefault, records, range(self.size)))
        payloads, counts = {}, [1] * self.size  # a byte more, since a buffer cannot be empty
        for record, rank in first_with.items():
            payloads[rank], length = record[8:], int.from_bytes(record[:8], "little")
            counts[rank] += length if length > _FIRST_GATHER else 0
        if max(counts) > 1:
            long = self._gather_bytes(payload[: counts[self.rank] - 1] + b".", tag, counts)
            starts = list(itertools.accumulate(counts, initial=0))
            payloads |= {rank: long[starts[rank] : starts[rank + 1]] for rank in payloads if counts[rank] > 1}
        return {rank: pickle.loads(each) for rank, each in payloads.items()}, firsts


def _with_length(payload: bytes, room: int) -> bytearray:
    return bytearray(len(payload).to_bytes(8, "little") + payload[:room].ljust(room))
