"""The number that the user's code is given as `trainer.world_size` where several ranks share a replica.

It counts replicas, so it must not divide a sum over all processes. So it records whether the script still has it.
"""

import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning_mp.comm import places


@dataclass(eq=False)
class Reading:
    """One place at which the script has read the world size."""

    place: str
    processes: int
    is_distributed: Callable[[], bool]  # says whether a test such as `> 1` is to be answered for the processes
    holders: int = 0  # how many copies and multiples of the number the script has
    is_counted: bool = True  # False if the number has only been compared, or has only sized a list or a sampler


def _comparison(compare: Callable[[int, Any], bool]) -> Callable:
    """A test such as `> 1` guards barriers and broadcasts, which all processes need."""

    def method(self: "WorldSize", other: Any) -> bool:
        self.is_compared = not self.is_multiple
        asks_if_distributed = type(other) is int and compare(1, other) != compare(2, other) == compare(3, other)
        counts_processes = asks_if_distributed and not self.is_multiple and self.reading.is_distributed()
        return compare(self.reading.processes if counts_processes else self.real, other)

    return method


def _escaping(convert: Callable) -> Callable:
    """The result is a plain number, whose life cannot be followed. The script is taken to keep it."""

    def method(self: "WorldSize", *others: Any) -> Any:
        self.reading.holders += 1
        return convert(self.real, *others)

    return method


class _EqualToInt(type):
    """OmegaConf and PyYAML look a value's exact type up in a table, and would refuse a subclass of int."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is int

    def __hash__(cls) -> int:
        return hash(int)


class WorldSize(int, metaclass=_EqualToInt):
    """The number of replicas, or a multiple of it such as the global batch size. `real` is its plain value."""

    reading: Reading
    is_multiple: bool
    is_compared = False

    @classmethod
    def of(cls, value: int, reading: Reading, is_multiple: bool = False) -> "WorldSize":
        size = cls(value)
        size.reading, size.is_multiple = reading, is_multiple
        reading.holders += 1
        return size

    __lt__, __le__, __eq__ = map(_comparison, (operator.lt, operator.le, operator.eq))
    __gt__, __ge__, __ne__ = map(_comparison, (operator.gt, operator.ge, operator.ne))
    __int__, __float__ = map(_escaping, (int, float))
    __reduce__ = _escaping(lambda value: (int, (value,)))
    __hash__ = int.__hash__

    def __mul__(self, other: Any) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        return WorldSize.of(self.real * other.real, self.reading, is_multiple=True)

    def __add__(self, other: Any) -> Any:
        self.reading.holders += self.is_multiple  # a running count of samples
        return self.real.__add__(other)

    def __rtruediv__(self, other: Any) -> Any:
        self.reading.holders += type(other) is int and other == 1
        return self.real.__rtruediv__(other)

    __rmul__, __radd__ = __mul__, __add__

    def __del__(self) -> None:
        self.reading.holders -= 1
        dropper = sys._getframe().f_back
        if self.is_compared and dropper and places.place_of(dropper) == self.reading.place:
            self.reading.is_counted = False
