"""The number that the user's code is given as `trainer.world_size` where several ranks share a replica."""

import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from lightning_mp.comm import places


@dataclass(eq=False)
class Reading:
    """One place at which the script has read the world size."""

    place: str
    processes: int
    is_held: bool = True  # the number still exists, in a variable or an attribute
    is_guard: bool = False  # it was only compared, as in `if trainer.world_size > 1:`


def _comparison(compare: Callable[[int, Any], bool]) -> Callable:
    def method(self: "WorldSize", other: Any) -> bool:
        self.is_compared = True
        asks_if_distributed = type(other) is int and compare(1, other) != compare(2, other) == compare(3, other)
        return compare(self.reading.processes if asks_if_distributed and self.is_distributed() else int(self), other)

    return method


class WorldSize(int):
    """It counts replicas. But a test such as `> 1` guards barriers and broadcasts, which all processes need.

    `is_distributed()` is called for such a test, and says whether it is to be answered for the processes.
    """

    reading: Reading
    is_distributed: Callable[[], bool]
    is_compared = False

    @classmethod
    def of(cls, replicas: int, reading: Reading, is_distributed: Callable[[], bool]) -> Self:
        size = cls(replicas)
        size.reading, size.is_distributed = reading, is_distributed
        return size

    __lt__, __le__, __eq__ = map(_comparison, (operator.lt, operator.le, operator.eq))
    __gt__, __ge__, __ne__ = map(_comparison, (operator.gt, operator.ge, operator.ne))
    __hash__ = int.__hash__

    def __reduce__(self) -> tuple:
        return int, (int(self),)

    def __del__(self) -> None:
        self.reading.is_held, dropper = False, sys._getframe().f_back
        self.reading.is_guard = self.is_compared and bool(dropper and places.place_of(dropper) == self.reading.place)
