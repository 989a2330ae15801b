"""The numbers that the user's code is given as the world size or as its rank, where several ranks share a replica.

They record what the script does with them, as far as Python shows it, so that mixing.py can find a wrong meaning.
"""

import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning_mp._compat.patches import SharedPatches
from lightning_mp._compat.serialization import save_with_python_pickler
from lightning_mp.comm import places

# While any such number lives, `torch.save` must write it as an int, since `torch.load` refuses a subclass.
_saving_as_int = SharedPatches()
_saving_as_int.installs(save_with_python_pickler)


@dataclass(eq=False)
class Reading:
    """One place at which the script has read such a number."""

    place: str
    for_guards: Callable[[], int] | None = None  # gives the value by which a test such as `> 1` is answered
    holders: int = 0  # how many copies and multiples of the number the script has
    is_counted: bool = True  # False if the number has only been compared or printed, or has sized a list or a sampler
    is_printed: bool = False  # or formatted, as into a file's name
    is_multiplied: bool = False  # by an integer, such as a batch size
    has_escaped: bool = False  # it has gone into a plain number, whose life cannot be followed
    is_accumulated: bool = False  # a multiple of it was added to something, as to a running count of samples
    has_divided: bool = False  # as in `batch_size // world_size`


def _comparison(compare: Callable[[int, Any], bool]) -> Callable:
    """A test such as `> 1` guards barriers and broadcasts, which all processes need."""

    def method(self: "TrackedInt", other: Any) -> bool:
        self.inspected_at = places.place_of(sys._getframe(1))
        for_guards = None if self.is_multiple else self.reading.for_guards
        is_guard = type(other) is int and compare(1, other) != compare(2, other) == compare(3, other)
        return compare(for_guards() if is_guard and for_guards else self.real, other)

    return method


def _printing(convert: Callable) -> Callable:
    def method(self: "TrackedInt", *others: Any) -> str:
        self.inspected_at, self.reading.is_printed = places.place_of(sys._getframe(1)), True
        return convert(self.real, *others)

    return method


def _escaping(convert: Callable) -> Callable:
    def method(self: "TrackedInt") -> Any:
        self.reading.has_escaped = True
        return convert(self.real)

    return method


class _EqualToInt(type):
    """OmegaConf, PyYAML and Python's pickler look up a value's exact type, and must find the entry of int."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is int

    def __hash__(cls) -> int:
        return hash(int)


class TrackedInt(int, metaclass=_EqualToInt):
    """The number of a reading, or a multiple of it such as the global batch size. `real` is its plain value."""

    reading: Reading
    is_multiple: bool
    inspected_at: str | None = None  # where it was last compared or printed
    _patches: object

    def __new__(cls, *args: Any) -> Any:
        """Code that converts a value to the type of another, as `statistics.mean` does, gets a plain int."""
        return int(*args)

    @classmethod
    def of(cls, value: int, reading: Reading, is_multiple: bool = False) -> "TrackedInt":
        number = int.__new__(cls, value)
        number.reading, number.is_multiple, number._patches = reading, is_multiple, _saving_as_int.hold()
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
        self.reading.is_multiplied = True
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

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        """NumPy would widen an array's dtype for a subclass of int."""
        plain = [each.real if isinstance(each, TrackedInt) else each for each in inputs]
        return getattr(ufunc, method)(*plain, **kwargs)

    def __del__(self) -> None:
        """A number that ends on the line that has inspected it was in no variable, and so had no other use."""
        self.reading.holders -= 1
        dropper = sys._getframe().f_back
        if not self.is_multiple and dropper and places.place_of(dropper) == self.inspected_at:
            self.reading.is_counted = False
