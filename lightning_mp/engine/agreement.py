"""Keeps the ranks of one replica alike where user code could part them: in steps, and in hooks between the steps.

Code on rank 0 alone may draw random numbers, so the ranks take over rank 0's random state around each of the user's
hooks. They also compare which sharded tensors they have edited, since each edits only its own slice.
"""

import io
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch import nn

from lightning_mp._compat.patches import Patches
from lightning_mp.comm import places
from lightning_mp.comm.group import Group
from lightning_mp.comm.roll_call import differ
from lightning_mp.engine.module_state import Newcomers, broadcast_common
from lightning_mp.engine.random_state import RandomState
from lightning_mp.engine.serving import Serving
from lightning_mp.tensor import mirrors
from lightning_mp.tensor.context import context_of
from lightning_mp.tensor.sketch import sketch


class _Report(NamedTuple):
    """What a rank tells the others when they meet. The numbers are checksums."""

    random_state: int
    has_drawn: bool  # since the last meeting
    edits: int
    draws: int
    has_newcomers: bool
    changes: tuple  # in this hook: of the tensors that are not sharded, and of the learning rates


class Agreement:
    """With `random_state=None` the ranks have their own samples and random numbers, as under `layerwise`."""

    def __init__(
        self, module: nn.Module, serving: Serving, random_state: RandomState | None, newcomers: Newcomers
    ) -> None:
        self._module, self._serving, self._gate, self._group = module, serving, serving.gate, serving.gate.mesh.model
        self._random, self._newcomers = random_state, newcomers
        self._edits = Counter[str]()
        self._digest = 0  # of the random state at the last meeting
        self._in_hook = False
        self._parted = False  # in this hook, the ranks have drawn different random numbers
        self.edit_places: dict[str, str | None] = {}
        self._draws = 0  # a checksum of the random states in which sharded tensors have drawn, since the last meeting

    def listen(self, patches: Patches) -> None:
        """To the sharded tensors, until `patches` end."""
        context = context_of(self._group)
        patches.set(context, "edits", self._edits)
        patches.set(context, "before_drawing", None if self._random is None else self._before_drawing)
        if self._random is not None:
            self._gate.state, self._gate.realign = self._random.digest, self._realign

    def before_step(self, has_newcomers: bool) -> None:
        self._meet("the start of a step", has_newcomers and self._random is not None)
        self._serving.before_step()

    @contextmanager
    def _realign(self, random_states_differ: bool) -> Iterator[None]:
        """A module that runs on all ranks draws the first rank's numbers. If it draws none, each keeps its own."""
        self._serving.realigned()
        if self._random is None or not random_states_differ:
            yield
            return
        own = self._random.dump()
        self._random.share(self._group, "calling a module")
        shared = self._random.digest()
        yield
        if self._random.digest() == shared:
            self._random.restore(io.BytesIO(own))
        else:
            self._parted = True

    @contextmanager
    def hook(self, name: str, place: str | None = None, is_frequent: bool = False) -> Iterator[None]:
        """Collective. Around code of the user's that all ranks run between the steps.

        After a frequent one, whole weights are compared only if their versions suggest it. `.data` counts none.
        """
        if self._in_hook:
            yield
            return
        self._meet(f"the start of {name}")
        self._in_hook, self._parted, versions = True, False, self._newcomers.versions()
        rates = self._serving.learning_rates()
        with self._gate.apart(name, ends_in_a_meeting=True):
            try:
                yield
            finally:
                self._in_hook = False
            changes = self._newcomers.versions() - versions, self._serving.learning_rates() - rates
            edits, rates_changes = map(set, zip(*self._meet(f"the end of {name}", changes=changes)))
        where = f"{name}{places.aside(place)}"
        if len(rates_changes) > 1:
            self._refuse_difference("learning rates", where)
        if self._parted:
            broadcast_common(self._module, self._group, with_gradients=True)
        elif len(edits) > 1 or not is_frequent:
            self._serving.share_module_state()
            self._compare_whole_weights(where)
        mirrors.check_all(context_of(self._group))

    def _compare_whole_weights(self, hook: str) -> None:
        trained = {name: p for name, p in self._module.named_parameters() if p.requires_grad}
        known = {name: p for name, p in trained.items() if type(p) is nn.Parameter and self._newcomers.is_known(p)}
        sums = {name: sketch(name, p).sums.tolist() for name, p in known.items() if p.numel() and not p.is_meta}
        first, *others = self._group.gather_objects(sums, "comparing the whole weights")
        for name, mine in first.items():
            if any(differ(mine, other.get(name, mine), self._gate.mesh.is_deterministic) for other in others):
                self._refuse_difference(f"values of {name}", hook)

    def _refuse_difference(self, what: str, hook: str) -> None:
        self._group.health.fail(
            f"The ranks of one replica have different {what} after {hook}, so they no longer train one model. Make "
            "every such change on all ranks, not under `is_global_zero`.",
            is_placed=True,
        )

    def _before_drawing(self, group: Group) -> None:
        """In a step the ranks must not wait for each other, so there they only compare afterwards."""
        if group is self._group and self._in_hook:
            self._meet("drawing random numbers for a sharded tensor")
        elif group is self._group and self._random is not None:
            self._draws = zlib.crc32(self._random.torchs()[-1], self._draws)

    def _meet(self, tag: str, has_newcomers: bool = False, changes: tuple = ()) -> list[tuple]:
        """Returns the `changes` of all ranks."""
        digest = 0 if self._random is None else self._random.digest()
        edited, draws, self._draws = sum(map(_checksum, self._edits.items())), self._draws, 0
        mine = _Report(digest, digest != self._digest, edited, draws, has_newcomers, changes)
        first, *others = (_Report(*each) for each in self._gate.gather_in_replica(tuple(mine), tag))
        if any(other.edits != first.edits for other in others):
            self._refuse_edits()
        self._edits.clear()
        self.edit_places.clear()
        if any(other.draws != first.draws for other in others):
            self._group.health.fail(
                "In the last step, some ranks drew random numbers that the others did not, so dropout or other noise "
                "on sharded tensors differed between them. Give the code that runs on some ranks only a "
                "`torch.Generator` of its own, or move it to a hook."
            )
        differing = [other for other in others if other.random_state != first.random_state]
        if differing and self._random is not None:
            self._random.share(self._group, tag)
            self._parted |= any(other.has_drawn for other in differing)
        self._digest = first.random_state
        if any(each.has_newcomers for each in (first, *others)):
            self._newcomers.share_in_replica(self._group)
        return [each.changes for each in (first, *others)]

    def _refuse_edits(self) -> None:
        mine = self._edits, self.edit_places
        everyones, where = zip(*self._group.gather_objects(mine, "comparing the edits of sharded tensors"))
        label = min(label for each in everyones for label in each if len({e[label] for e in everyones}) > 1)
        counts = [each[label] for each in everyones]
        place = where[counts.index(max(counts))].get(label)
        self._group.health.fail(
            f"The ranks of one replica edited {label} {counts} times{places.aside(place)}. It is sharded, so an "
            "edit on some ranks changes only some of it. Make every edit on all ranks, not under `is_global_zero`. "
            "To divide an optimizer's work among the ranks, use shard_optimizer=True.",
            is_placed=place is not None,
        )


def _checksum(item: tuple[str, int]) -> int:
    return zlib.crc32(item[0].encode(), item[1])
