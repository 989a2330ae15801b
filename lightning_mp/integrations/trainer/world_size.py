"""The numbers that the user's code gets as the world size or as its rank, where several ranks share a replica.

They record what the script does with them, as far as Python shows it, so that mixing.py can find a wrong meaning.

Python does not show every use: `tensor / size` and `range(size)` call no method of the number. So every reading counts
as used in a computation. As a last resort, two checks look at the reading frame to exempt common scripts that would
otherwise be rejected: `Reading.is_in_expression_of` and `TrackedInt.__del__`. Both only recognize a number that never
was in a variable, and so cannot have had another use.
"""

import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from lightning_mp._compat.patches import SharedPatches
from lightning_mp._compat.serialization import save_with_python_pickler
from lightning_mp.comm import call_sites

# While any such number lives, `torch.save` must write it as an int, since `torch.load` rejects a subclass.
_saving_as_int = SharedPatches()
_saving_as_int.installs(save_with_python_pickler)


@dataclass(eq=False)
class Reading:
    """One read of the world size or the rank by the script, and what has become of the number."""

    call_site: str
    for_guards: Callable[[], int] | None = None  # It returns the value by which a test such as `> 1` is answered.
    holders: int = 0  # The script holds this many copies and multiples of the number.
    is_counted: bool = True  # It is False if the number was only compared or printed, or sized a list or a sampler.
    is_printed: bool = False  # It was printed or formatted, as into a file's name.
    is_multiplied: bool = False  # It was multiplied by an integer, such as a batch size.
    has_escaped: bool = False  # It has gone into a plain number, whose life cannot be followed.
    is_accumulated: bool = False  # A multiple of it was added to something, as to a running count of samples.
    was_divisor: bool = False  # It was the divisor of a floor division, as in `batch_size // world_size`.

    def is_in_expression_of(self, frame: FrameType) -> bool:
        """Returns whether the frame is evaluating an expression with the number, which lives but is in no variable."""
        if not self.holders or self.call_site.rpartition(":")[0] != frame.f_code.co_filename:
            return False
        values = list(frame.f_locals.values())
        values += [each for value in values for each in getattr(value, "__dict__", {}).values()]
        return not any(isinstance(value, TrackedInt) and value.reading is self for value in values)


def _comparison(compare: Callable[[int, Any], bool]) -> Callable:
    """Returns a comparison method. It recognizes guards such as `> 1`, which tell one process from several."""

    def method(self: "TrackedInt", other: Any) -> bool:
        self.inspected_at = call_sites.call_site_of(sys._getframe(1))
        for_guards = None if self.is_multiple else self.reading.for_guards
        is_guard = type(other) is int and compare(1, other) != compare(2, other) == compare(3, other)
        return compare(for_guards() if is_guard and for_guards else self.real, other)

    return method


def _printing(convert: Callable) -> Callable:
    def method(self: "TrackedInt", *others: Any) -> str:
        self.inspected_at, self.reading.is_printed = call_sites.call_site_of(sys._getframe(1)), True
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
    """The number that a reading gave, or a multiple such as the global batch size. `real` is its plain value."""

    reading: Reading
    is_multiple: bool
    inspected_at: str | None = None  # The call site that has last compared or printed it.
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
        self.reading.was_divisor = True
        return self.real.__rfloordiv__(other)

    def __rtruediv__(self, other: Any) -> Any:
        self.reading.has_escaped |= type(other) is int and other == 1
        return self.real.__rtruediv__(other)

    __rmul__, __radd__ = __mul__, __add__

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        """Passes plain ints to NumPy, which would widen an array's dtype for a subclass of int."""
        plain = [each.real if isinstance(each, TrackedInt) else each for each in inputs]
        return getattr(ufunc, method)(*plain, **kwargs)

    def __del__(self) -> None:
        """Exempts a number that was only compared or printed, as in `if trainer.world_size > 1:`.

        Such a number dies on the line that has inspected it. One that is kept in a variable dies on a later line, and
        stays counted.
        """
        self.reading.holders -= 1
        dropper = sys._getframe().f_back
        if not self.is_multiple and dropper and call_sites.call_site_of(dropper) == self.inspected_at:
            self.reading.is_counted = False
