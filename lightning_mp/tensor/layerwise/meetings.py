"""Ranks with samples of their own may run different code, so they meet before each sharded layer and compare notes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from lightning_mp.comm.group import Group
from lightning_mp.tensor import cut as cuts
from lightning_mp.tensor.placement import Shard


class Fetchable(Protocol):
    """The output of a column layer that is still sharded by features."""

    def is_held(self) -> bool: ...

    def fetch(self) -> None:
        """Collective. Give each rank its own samples of it."""


class _Note(NamedTuple):
    place: str
    rows: int
    offer: Any  # what this rank could do together with the others
    needs: int | None  # the number of an output that this rank cannot go on without
    holds: list[int]  # the numbers of the outputs that it still refers to


class Meetings:
    """One for a group. `unfetched` has the same keys on all of its ranks."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.in_step = False
        self.unfetched: dict[int, Any] = {}
        self.last_input: Any = None  # of a column layer, with what was gathered of it
        self._count = self._finished = 0  # outputs that have been registered, and those before the last `finish`

    @contextmanager
    def step(self) -> Iterator[None]:
        """Collective. Outputs may stay unfetched inside, since the ranks are sure to meet at its end."""
        self.in_step = True
        try:
            yield
        finally:
            self.in_step, self.last_input = False, None
        self.finish()

    def register(self, output: Fetchable) -> int:
        """All ranks must do so. Returns its number."""
        self._count += 1
        self.unfetched[self._count] = output
        return self._count

    def before_layer(self, name: str, rows: int, offer: Any = None) -> tuple[Shard, list[Any]]:
        """Returns how the group's samples are sharded, and every rank's `offer`."""
        notes = self._meet(name, rows, offer)
        return Shard(self.group, 0, cuts.adjacent(*(note.rows for note in notes))), [note.offer for note in notes]

    def fetch(self, number: int) -> None:
        """One rank may call this alone: the others take part from wherever they meet next."""
        if number in self.unfetched:
            self._exchange_notes("", 0, None, number)

    def finish(self) -> None:
        """Collective. Fetch all that is still held, so that using it later takes no other rank."""
        if self._finished < self._count:  # even if none is left here: another rank may still be on its way
            self._finished = self._count
            self._meet("the end of a step", 0, None)
            while self.unfetched:
                self.unfetched.pop(min(self.unfetched)).fetch()

    def _meet(self, place: str, rows: int, offer: Any) -> list[_Note]:
        notes = self._exchange_notes(place, rows, offer, None)
        while any(note.needs is not None for note in notes):  # those ranks are still on their way here
            notes = self._exchange_notes(place, rows, offer, None)
        for note in notes:
            if note.place != place:
                self.group.health.out_of_step(f"{place}#".encode(), f"{note.place}#".encode())
        return notes

    def _exchange_notes(self, place: str, rows: int, offer: Any, needs: int | None) -> list[_Note]:
        holds = [number for number, output in self.unfetched.items() if output.is_held()]
        everyones = self.group.gather_objects((place, rows, offer, needs, holds), "the next layerwise layer")
        notes = [_Note(*each) for each in everyones]
        for number in sorted(self.unfetched):
            if any(note.needs == number for note in notes):
                self.unfetched.pop(number).fetch()
            elif not any(number in note.holds for note in notes):
                del self.unfetched[number]
        return notes
