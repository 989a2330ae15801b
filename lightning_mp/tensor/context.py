"""The state that the sharded tensors of one mesh have in common."""

import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self, cast

from torch.utils.weak import WeakIdKeyDictionary

from lightning_mp._compat.patches import Patches, SharedPatches
from lightning_mp.comm.group import Group
from lightning_mp.tensor.consistency import ConsistencyCheck
from lightning_mp.tensor.effects import Effects
from lightning_mp.tensor.gradient_bucket import GradientQueue
from lightning_mp.tensor.gradient_memory import GradientMemory
from lightning_mp.tensor.live import Live
from lightning_mp.tensor.mode import Level, Mode, Undecided
from lightning_mp.tensor.redistribution_cache import RedistributionCache

if TYPE_CHECKING:
    from lightning_mp.tensor.call_cache import CachedCall

TORCH_PATCHES = SharedPatches()  # `bypasses.py` and `custom_functions.py` make them


@dataclass
class Census:
    """Where a step has split a sample, and where it has had to gather one."""

    splits: dict[str, tuple[int, tuple[int, ...]]] = field(default_factory=dict)  # by layer: the axis and the shape
    gathers: Counter[str] = field(default_factory=Counter)  # bytes, by function


class Context:
    """The engine holds it, and so does each sharded tensor. It ends with the last of them, and so do the patches."""

    def __init__(self) -> None:
        self.patches: Patches | None = TORCH_PATCHES.hold()
        self.live = Live()
        self.call_cache: dict[tuple, CachedCall] = {}  # by the signature of a call
        self.gradient_memory: GradientMemory | None = None  # an engine's, while it trains
        self.assigned = WeakIdKeyDictionary()  # parameter -> "data" or "grad" -> a function that finds its source
        self.mirrors: list[tuple[Group, weakref.ref]] = []  # those that are open
        self.replicated_inputs = RedistributionCache(256)  # for replicated tensors
        self.gathered_inputs = RedistributionCache(4)  # for those sharded by tokens; each entry holds a full tensor
        self.gradient_queue = GradientQueue()
        self.by_tokens: frozenset[str] = frozenset()  # the labels of the row layers that reduce-scatter their outputs
        self.sample_group: Group | None = None  # under context parallelism, the ranks that split each sample
        self.census: Census | None = None  # while a step of theirs is traced
        self.plain_functions: frozenset[str] = frozenset()  # the plan's custom Functions for `kernels/plain.py`
        self.verdicts: dict[tuple, tuple[Any, int]] = {}  # what `kernels/verification.py` has found in this run
        # A run sets these two, to check that the ranks of a replica do the same.
        self.check: ConsistencyCheck | None = None
        self.effects: Effects | None = None
        self.is_training = False  # in the backward pass of a training step
        self.made = 0  # how many tensors other than views the ranks have made since they last entered lockstep
        # `set_mode` sets these. They are plain attributes, since every call reads some and Dynamo may trace that.
        self._by_level: dict[Level, Mode | None] = dict.fromkeys(Level)
        self.modes: tuple[Mode, ...] = ()  # the active ones, in the order of their levels
        self.in_lockstep = True  # whether all ranks of the tensor-parallel group are known to make the same calls
        self.undecided: Undecided | None = None
        self.ranks_mode: Mode | None = None
        self.weights_mode: Mode | None = None
        self.splits_samples = False

    def set_mode(self, level: Level, mode: Mode | None) -> None:
        self._by_level[level] = mode
        self.modes = tuple(filter(None, self._by_level.values()))
        if level is Level.RANKS:
            self.ranks_mode, self.in_lockstep = mode, mode is None
            self.undecided = mode if isinstance(mode, Undecided) else None
        elif level is Level.WEIGHTS:
            self.weights_mode = mode
        else:
            self.splits_samples = mode is not None and mode.splits_samples

    def before_collective(self, group: Group, tag: str) -> None:
        for mode in self.modes:
            mode.before_collective(group, tag)

    @contextmanager
    def in_run(self) -> Iterator[None]:
        """Afterwards torch stays patched only for sharded tensors, and not for a traceback that holds this context."""
        held = self.patches
        yield
        self.patches = None if next(iter(self.live), None) is None else held

    def clear_step_caches(self) -> None:
        self.replicated_inputs.clear()
        self.gathered_inputs.clear()
        self.gradient_queue.start_step()

    def __deepcopy__(self, memo: dict) -> Self:
        return self


def find_context(group: Group) -> Context | None:
    return cast("Context | None", group.of_mesh.state())


def context_of(group: Group) -> Context:
    """That of the group's mesh, which is made if there is none."""
    context = find_context(group)
    if context is None:
        context = Context()
        group.of_mesh.attach(context)
    elif context.patches is None:
        context.patches = TORCH_PATCHES.hold()
    return context
