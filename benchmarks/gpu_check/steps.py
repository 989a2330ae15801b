"""What a step is: a function that every rank of a grid calls with its `Lab`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


class Grid(NamedTuple):
    model: int  # ranks in a replica
    data: int  # replicas

    @property
    def ranks(self) -> int:
        return self.model * self.data

    def __str__(self) -> str:
        return f"{self.model}x{self.data}"


ALONE, PAIR, SQUARE = Grid(1, 1), Grid(2, 1), Grid(2, 2)


class Tolerance(NamedTuple):
    limit: float
    reason: str


@dataclass(frozen=True)
class Step:
    """With a `tolerance`, the function returns tensors by name, and each rank's must match those of one device.

    Without one it asserts what it must, and may return a line for the report.
    """

    name: str
    function: Callable[[Any], Any]
    tolerance: Tolerance | None = None
    grids: Sequence[Grid] = (PAIR, SQUARE)
    seconds: float = 60  # its time limit, once the processes have started
    reserved: float = 0  # seconds of the whole run that earlier steps must leave to it
    gpu_only: bool = False
    needs: str | None = None  # a package, without which it is skipped
    own_process: bool = False  # it gets new processes, and no others run meanwhile
    last: bool = False  # it is slow, so it gets the time that all others leave
    note: str = ""  # for the end of the report


STEPS: list[Step] = []


def step(name: str, tolerance: Tolerance | None = None, **options: Any) -> Callable[[Callable], Callable]:
    """Adds the decorated function to the check. The options are the fields of `Step`."""

    def add(function: Callable) -> Callable:
        STEPS.append(Step(name, function, tolerance, **options))
        return function

    return add
