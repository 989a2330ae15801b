"""Keeps the ranks of one replica alike where user code could part them: in steps, and in hooks between the steps.

Code on rank 0 alone may draw random numbers, so the ranks take over rank 0's random state around each of the user's
hooks. They also compare which sharded tensors they have edited, since each edits only its own slice.
"""

import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_mp._compat.dispatch import tree_leaves
from lightning_mp._compat.operators import works_on_lists
from lightning_mp._compat.patches import Patches
from lightning_mp._compat.recomputation import unrecorded
from lightning_mp.comm.group import Group
from lightning_mp.engine.module_state import Newcomers, broadcast_common
from lightning_mp.engine.random_state import RandomState
from lightning_mp.tensor import mirrors
from lightning_mp.tensor.context import context_of
from lightning_mp.tensor.fallback import name_of
from lightning_mp.tensor.sharded import Proxy
from lightning_mp.tensor.sketch import differ, sketch
from lightning_mp.tensor.steps import HANDLERS

_SAMPLE = 1 << 16  # the most elements of an operand that are compared


class _Report(NamedTuple):
    """What a rank tells the others when they meet. The numbers are checksums."""

    random_state: int
    has_drawn: bool  # since the last meeting
    edits: int
    draws: int
    has_newcomers: bool


class Agreement:
    """With `random_state=None` the ranks have their own samples and random numbers, as under `layerwise`."""

    def __init__(self, module: nn.Module, group: Group, random_state: RandomState | None, newcomers: Newcomers) -> None:
        self._module, self._group = module, group
        self._random, self._newcomers = random_state, newcomers
        self._edits = Counter[str]()
        self._digest = 0  # of the random state at the last meeting
        self._in_hook = False
        self._parted = False  # in this hook, the ranks have drawn different random numbers
        self._uses: list[tuple[str, str, list[Tensor]]] = []  # in this hook: a label, a call, its whole operands
        self._draws = 0  # a checksum of the random states in which sharded tensors have drawn, since the last meeting

    def listen(self, patches: Patches) -> None:
        """To the sharded tensors, until `patches` end."""
        context = context_of(self._group)
        patches.set(context, "edits", self._edits)
        patches.set(context, "before_drawing", None if self._random is None else self._before_drawing)

    def before_step(self, has_newcomers: bool) -> None:
        self._meet("the start of a step", has_newcomers and self._random is not None)

    @contextmanager
    def hook(self, name: str) -> Iterator[None]:
        """Collective. Around code of the user's that all ranks run between the steps."""
        if self._in_hook:
            yield
            return
        context = context_of(self._group)
        self._meet(f"the start of {name}")
        self._in_hook, self._parted, self._uses = True, False, []
        before, context.before_call = context.before_call, self._note_use
        try:
            yield
        finally:
            self._in_hook, context.before_call = False, before
        self._meet(f"the end of {name}")
        if self._parted:
            self._mend(name)
        self._uses = []
        mirrors.check_all(context)

    def _before_drawing(self, group: Group) -> None:
        """In a step the ranks must not wait for each other, so there they only compare afterwards."""
        if group is self._group and self._in_hook:
            self._meet("drawing random numbers for a sharded tensor")
        elif group is self._group and self._random is not None:
            self._draws = zlib.crc32(self._random.torchs()[-1], self._draws)

    def _note_use(self, func: Callable, args: tuple, kwargs: dict) -> None:
        if func in HANDLERS and not works_on_lists(name_of(func)):  # a question about a tensor
            return
        leaves = tree_leaves((args, kwargs))
        label = next((each.label for each in leaves if isinstance(each, Proxy)), Proxy.label)
        numbers = [each for each in leaves if isinstance(each, (int, float, slice, np.number))]
        tensors = [t for t in leaves if type(t) is Tensor and t.layout == torch.strided and t.numel() and not t.is_meta]
        unread = name_of(func) == "baddbmm"  # its first operand may be `torch.empty`
        with unrecorded(), torch.no_grad():
            sums = [sketch(label, t.flatten()[:: t.numel() // _SAMPLE + 1]).sums for t in tensors[unread:]]
        self._uses.append((label, f"{name_of(func)} {numbers}", sums))

    def _mend(self, hook: str) -> None:
        """The ranks have drawn different numbers. Whole weights become rank 0's, but slices cannot."""
        mine = [(label, call, [(each.tolist(), each.is_cpu) for each in sums]) for label, call, sums in self._uses]
        first, *others = self._group.gather_objects(mine, f"comparing the random numbers of {hook}")
        for uses in others:
            remaining = iter(first)  # rank 0 may have made further calls of its own
            for use in uses:
                if not any(_is_same_use(each, use) for each in remaining):
                    raise RuntimeError(
                        f"In {hook}, some ranks drew random numbers that the others did not, and then they used "
                        f"different values with {use[0]}, which is sharded. Give the code that runs on some ranks "
                        "only a `torch.Generator` of its own, or move it to the end of the hook."
                    )
        broadcast_common(self._module, self._group, with_gradients=True)

    def _meet(self, tag: str, has_newcomers: bool = False) -> None:
        digest = 0 if self._random is None else self._random.digest()
        edited, draws, self._draws = sum(map(_checksum, self._edits.items())), self._draws, 0
        mine = _Report(digest, digest != self._digest, edited, draws, has_newcomers)
        first, *others = (_Report(*each) for each in self._group.gather_objects(tuple(mine), tag))
        if any(other.edits != first.edits for other in others):
            self._refuse_edits()
        self._edits.clear()
        if any(other.draws != first.draws for other in others):
            raise RuntimeError(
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

    def _refuse_edits(self) -> None:
        everyones = self._group.gather_objects(self._edits, "comparing the edits of sharded tensors")
        label = min(label for each in everyones for label in each if len({e[label] for e in everyones}) > 1)
        raise RuntimeError(
            f"The ranks of one replica edited {label} {[each[label] for each in everyones]} times. It is sharded, so "
            "an edit on some ranks changes only some of it. Make every edit on all ranks, not under `is_global_zero`. "
            "To divide an optimizer's work among the ranks, use shard_optimizer=True."
        )


def _is_same_use(first: tuple, other: tuple) -> bool:
    same_call = first[:2] == other[:2] and len(first[2]) == len(other[2])
    return same_call and not any(differ(a, b, is_cpu) for (a, is_cpu), (b, _) in zip(first[2], other[2]))


def _checksum(item: tuple[str, int]) -> int:
    return zlib.crc32(item[0].encode(), item[1])
