"""The numbers that the user's code is given as the world size or as its rank, where several ranks share a replica.

They record what the script does with them, as far as Python shows it, so that mixing.py can find a wrong meaning.
"""

import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning_mp.comm import places


@dataclass(eq=False)
class Reading:
    """One place at which the script has read such a number."""

    place: str
    for_guards: Callable[[], int] | None = None  # gives the value by which a test such as `> 1` is answered
    holders: int = 0  # how many copies and multiples of the number the script has
    is_counted: bool = True  # False if the number has only been compared or printed, or has sized a list or a sampler
    has_escaped: bool = False  # it has gone into a plain number, whose life cannot be followed
    is_accumulated: bool = False  # a multiple of it was added to something, as to a running count of samples
    has_divided: bool = False  # as in `batch_size // world_size`


def _comparison(compare: Callable[[int, Any], bool]) -> Callable:
    """A test such as `> 1` guards barriers and broadcasts, which all processes need."""

    def method(self: "TrackedInt", other: Any) -> bool:
        self.is_inspected, for_guards = not self.is_multiple, None if self.is_multiple else self.reading.for_guards
        is_guard = type(other) is int and compare(1, other) != compare(2, other) == compare(3, other)
        return compare(for_guards() if is_guard and for_guards else self.real, other)

    return method


def _printing(convert: Callable) -> Callable:
    def method(self: "TrackedInt", *others: Any) -> str:
        self.is_inspected = not self.is_multiple
        return convert(self.real, *others)

    return method


def _escaping(convert: Callable) -> Callable:
    def method(self: "TrackedInt") -> Any:
        self.reading.has_escaped = True
        return convert(self.real)

    return method


class _EqualToInt(type):
    """OmegaConf and PyYAML look a value's exact type up in a table, and would refuse a subclass of int."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is int

    def __hash__(cls) -> int:
        return hash(int)


class TrackedInt(int, metaclass=_EqualToInt):
    """The number of a reading, or a multiple of it such as the global batch size. `real` is its plain value."""

    reading: Reading
    is_multiple: bool
    is_inspected = False  # it has been compared or printed

    @classmethod
    def of(cls, value: int, reading: Reading, is_multiple: bool = False) -> "TrackedInt":
        number = cls(value)
        number.reading, number.is_multiple = reading, is_multiple
        reading.holders += 1
        return number

    __lt__, __le__, __eq__ = map(_comparison, (operator.lt, operator.le, operator.eq))
    __gt__, __ge__, __ne__ = map(_comparison, (operator.gt, operator.ge, operator.ne))
    __format__, __repr__ = map(_printing, (format, repr))
    __int__, __float__ = map(_escaping, (int, float))
    __reduce__ = _escaping(lambda value: (int, (value,)))
    __hash__ = int.__hash__

    def __mul__(self, other: Any) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        return TrackedInt.of(self.real * other.real, self.reading, is_multiple=True)

    def __add__(self, other: Any) -> Any:
        if self.is_multiple:
            self.reading.is_accumulated = self.reading.has_escaped = True
        return self.real.__add__(other)

    def __rfloordiv__(self, other: Any) -> Any:
        self.reading.has_divided = True
        return self.real.__rfloordiv__(other)

    def __rtruediv__(self, other: Any) -> Any:
        self.reading.has_escaped |= type(other) is int and other == 1
        return self.real.__rtruediv__(other)

    __rmul__, __radd__ = __mul__, __add__

    def __del__(self) -> None:
        self.reading.holders -= 1
        dropper = sys._getframe().f_back
        if self.is_inspected and dropper and places.place_of(dropper) == self.reading.place:
            self.reading.is_counted = False
