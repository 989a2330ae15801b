"""Keeps the ranks of one replica alike where user code could part them: in steps, and in hooks between the steps.

Code on rank 0 alone may draw random numbers, so the ranks take over rank 0's random state around each of the user's
hooks. They also compare which sharded tensors they have edited, since each edits only its own slice.
"""

import inspect
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor
from torch.utils._pytree import tree_leaves

from lightning_mp._compat.recomputation import unrecorded
from lightning_mp.comm.group import Group
from lightning_mp.engine.module_state import Newcomers, broadcast_common
from lightning_mp.engine.random_state import RandomState
from lightning_mp.tensor import dispatch, mirrors
from lightning_mp.tensor.fallback import name_of
from lightning_mp.tensor.rules import noise
from lightning_mp.tensor.sharded import Proxy, edits
from lightning_mp.tensor.sketch import differ, sketch
from lightning_mp.tensor.steps import HANDLERS

# The hooks that Lightning calls on every rank.
_HOOKS = {name for name in vars(Callback) if name.startswith("on_") and "checkpoint" not in name} - {"on_exception"}
_HOOKS |= {"configure_optimizers", "configure_gradient_clipping", "optimizer_zero_grad", "lr_scheduler_step"}
_SAMPLE = 1 << 16  # the most elements of an operand that are compared


class _Report(NamedTuple):
    random_state: int
    has_drawn: bool
    edits: int
    draws: int
    has_newcomers: bool


class Agreement:
    """With `random_state=None` the ranks have their own samples and random numbers, as under `layerwise`."""

    def __init__(self, trainer: Trainer, group: Group, random_state: RandomState | None, newcomers: Newcomers) -> None:
        self._module, self._group = trainer.lightning_module, group
        self._random, self._newcomers = random_state, newcomers
        self._edits = edits[group] = Counter()
        self._digest = 0  # of the random state at the last meeting
        self._in_hook = self._parted = False
        self._uses: list[tuple[str, str, list[Tensor]]] = []  # in this hook: a label, a call, its whole operands
        self._draws = 0  # a checksum of the random states in which sharded tensors have drawn, since the last meeting
        if random_state is not None:
            noise.before_drawing.append(self._before_drawing)
        self._hooks = self._common_hooks(trainer)
        self.watch_hook("on_train_epoch_end")  # before the weights are saved
        self.watch_hook("on_train_end")

    def close(self) -> None:
        edits.pop(self._group, None)
        if self._random is not None:
            noise.before_drawing.remove(self._before_drawing)

    def watch_hook(self, name: str) -> None:
        self._hooks.add(f"[LightningModule]{type(self._module).__name__}.{name}")

    def _common_hooks(self, trainer: Trainer) -> set[str]:
        """The user's hooks that all ranks have, under the names that Lightning gives its profiler."""
        owners: list[tuple[str, Any]] = [(f"[Callback]{each.state_key}", each) for each in trainer.callbacks]  # type: ignore[attr-defined]
        owners.append((f"[LightningModule]{type(self._module).__name__}", self._module))
        counts = Counter(title for title, _ in owners)
        mine = {(f"{title}.{h}", counts[title]) for title, owner in owners for h in _HOOKS if _is_users(owner, h)}
        return {action for action, _ in mine.intersection(*self._group.gather_objects(mine, "comparing the hooks"))}

    def before_step(self, has_newcomers: bool) -> None:
        self._meet("the start of a step", has_newcomers and self._random is not None)

    def around_hooks(self, profile: Callable[[str], AbstractContextManager]) -> Callable:
        """In place of the profiler's `profile`, which Lightning enters for each hook of each callback."""

        def around(action: str) -> AbstractContextManager:
            return self._hook(action, profile) if action in self._hooks and not self._in_hook else profile(action)

        return around

    @contextmanager
    def _hook(self, action: str, profile: Callable) -> Iterator[Any]:
        name = action.rpartition(".")[2]
        self._meet(f"the start of {name}")
        self._in_hook, self._parted, self._uses = True, False, []
        dispatch.observers.append(self._note_use)
        try:
            with profile(action) as entered:
                yield entered
        finally:
            self._in_hook = False
            dispatch.observers.remove(self._note_use)
        self._meet(f"the end of {name}")
        if self._parted:
            self._mend(name)
        self._uses = []
        mirrors.check_all()

    def _before_drawing(self, group: Group) -> None:
        """In a step the ranks must not wait for each other, so there they only compare afterwards."""
        if group is self._group and self._in_hook:
            self._meet("drawing random numbers for a sharded tensor")
        elif group is self._group and self._random is not None:
            self._draws = zlib.crc32(self._random.torchs()[-1], self._draws)

    def _note_use(self, func: Callable, args: tuple, kwargs: dict) -> None:
        if func in HANDLERS and not name_of(func).startswith("_f"):  # a question; `_foreach` and `_fused` are not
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


def _is_users(owner: Any, hook: str) -> bool:
    method = getattr(owner, hook, None)
    module = getattr(inspect.unwrap(method), "__module__", None) if callable(method) else "lightning"
    return str(module).partition(".")[0] != "lightning"
