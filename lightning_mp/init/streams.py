"""Records each deferred draw's position in its generator's stream, so that a replay honours seeds and `fork_rng`.

A draw on the meta device does not advance its generator, and advancing it here would change other programs' numbers.
So each draw leaves a mark in 31 bits of the generator's state that never reach its output: the Mersenne Twister reads
only the top bit of its first word. Seeding wipes the mark, and restoring a saved state brings that state's mark back.
"""

import itertools
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from lightning_mp._compat.dispatch import without_dispatch_modes, without_torch_function

_FIRST_WORD, _UNREAD_BITS = 3, 0x7FFFFFFF  # the index counts 64-bit words of the state, of which word 0 is the seed
_marks = itertools.count(1 << 30)


class Position(NamedTuple):
    seed: int
    state: bytes  # without the mark
    mark: int


class Draw(NamedTuple):
    generator: torch.Generator | None  # None is the global one
    before: Position
    after: Position


@lru_cache(maxsize=8)
def _shared(state: bytes) -> bytes:
    """Interns a state, since most draws have the same one."""
    return state


def position_of(generator: torch.Generator) -> Position:
    words = generator.get_state().numpy().view(np.uint64)
    mark = int(words[_FIRST_WORD]) & _UNREAD_BITS
    words[_FIRST_WORD] -= np.uint64(mark)
    return Position(generator.initial_seed(), _shared(words.tobytes()), mark)


def _move(generator: torch.Generator, position: Position) -> None:
    words = np.frombuffer(position.state, np.uint64).copy()
    words[_FIRST_WORD] += np.uint64(position.mark)
    generator.set_state(torch.from_numpy(words.view(np.uint8)))


def note_draw(generator: torch.Generator | None = None) -> Draw | None:
    """Leaves a new mark in a CPU generator, and returns its positions before and after."""
    source = generator or torch.default_generator
    if source.device.type != "cpu":
        return None
    with without_torch_function(), without_dispatch_modes():
        before = position_of(source)
        after = before._replace(mark=next(_marks) & _UNREAD_BITS)
        _move(source, after)
    return Draw(None if source is torch.default_generator else source, before, after)


class Streams:
    """Maps each recorded position to the state that the generator would have had there in an ordinary build."""

    def __init__(self, start: Position) -> None:
        self._real: dict[Position, Position] = {}
        self._latest: dict[int, Position] = {}  # by seed
        self._current = start  # the global generator's recorded position
        self.seek(torch.default_generator, start)

    def seek(self, generator: torch.Generator, position: Position) -> None:
        if position not in self._real:
            # Unless it was just seeded, something that is not replayed has drawn. Going on from the latest draw
            # then keeps two layers from getting the same numbers.
            just_seeded = position == position_of(torch.Generator().manual_seed(position.seed))
            self._real[position] = position if just_seeded else self._latest.get(position.seed, position)
        _move(generator, self._real[position])

    def enter(self, draws: Sequence[Draw]) -> None:
        """Sets the generators for a call that stands for these draws. Without any, it continues from the last draw."""
        firsts = {None: self._current} | {draw.generator: draw.before for draw in reversed(draws)}
        for generator, position in firsts.items():
            self.seek(generator or torch.default_generator, position)

    def leave(self, draws: Sequence[Draw]) -> None:
        """Notes the states in which the call for these draws has left the generators."""
        lasts = {None: self._current} | {draw.generator: draw.after for draw in draws}
        self._current = lasts[None]
        for generator, position in lasts.items():
            self._real[position] = real = position_of(generator or torch.default_generator)
            if real.state != position.state:  # the replay has drawn from it
                self._latest[position.seed] = real

    def finish(self, found: Iterable[tuple[torch.Generator, Position, Position]]) -> None:
        """Leaves each generator where an ordinary build would.

        Each comes with its position before the replay, on this rank and on rank 0. One that has drawn since the build,
        or that has a seed of its own on this rank, goes back to that position.
        """
        recorded = {position.state for position in self._real}
        for generator, own, first in found:
            if own.state == first.state and own.state in recorded:
                self.seek(generator, first)
            else:
                _move(generator, own)
