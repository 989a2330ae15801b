"""Keeps the ranks of a replica in the same state, although each runs the user's steps and hooks by itself.

Before each step and around each hook, the ranks exchange one `_Report`. They take the first rank's random state, since
code on rank 0 may have drawn numbers. And they raise if they differ in their edits of sharded tensors, their learning
rates, their dropout masks or the records of the `ConsistencyCheck`.
"""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import nn

from lightning_mp._compat.notices import rank_zero_warn
from lightning_mp._compat.patches import Patches
from lightning_mp.comm import call_sites, profiling
from lightning_mp.comm.group import Group
from lightning_mp.run.hyperparameters import Hyperparameters
from lightning_mp.run.module_state import Look, NewParameters, broadcast_common, broadcast_packed, is_plain
from lightning_mp.run.random_state import RandomState
from lightning_mp.run.solo.serving import Serving
from lightning_mp.tensor import effects, mirrors
from lightning_mp.tensor.context import context_of
from lightning_mp.tensor.sketch import differ, on_host


class _Report(NamedTuple):
    """What a rank tells the others at a synchronisation. The integers are checksums."""

    random_state: int
    has_drawn: bool  # whether the random state has changed since the last synchronisation
    edits: int
    draws: int
    drawers: int
    state_after_draws: int  # the random state at the end of the step
    is_compiled: bool
    records: list[int]  # the checksums of the `ConsistencyCheck`
    hyperparameters: int  # the learning rates and the like that the updates have used
    has_new_parameters: bool
    news: Any  # a payload for the caller


class Agreement(effects.Effects):
    """Synchronises a replica's ranks. With `random_state=None` each rank has its own samples and random numbers."""

    def __init__(
        self, module: nn.Module, serving: Serving, random_state: RandomState | None, newcomers: NewParameters
    ) -> None:
        super().__init__()
        self._module, self._serving, self._gate, self._group = module, serving, serving.gate, serving.gate.mesh.model
        self._random, self._new_parameters = random_state, newcomers
        self._digest = 0  # the random state's digest at the last synchronisation
        self._context = context_of(self._group)
        self._draws = 0  # a checksum of the random states that sharded tensors have drawn from
        self._drawers = 0  # a checksum of the sizes of the compiled graphs that have drawn
        self._state_after_draws = 0
        self._is_compiled = False  # whether any rank ran compiled code, as of the last synchronisation
        self._check = self._context.check
        self._last_change: str | None = None  # the hook that last changed hyperparameters on some ranks only

    def listen(self, patches: Patches, optimizers: Callable[[], Sequence[Any]]) -> None:
        """Starts recording edits, random draws and optimizer steps, until `patches` end."""
        self._hyperparameters = Hyperparameters(patches, optimizers)
        patches.set(self._context, "effects", self)

    def before_step(self, has_new_parameters: bool) -> None:
        look = self._serving.look_at_module()
        looks = self._sync("the start of a step", has_new_parameters and self._random is not None, look and tuple(look))
        if any(looks):
            self._serving.share_module_state([each and Look(*each) for each in looks])

    @contextmanager
    def step(self) -> Iterator[None]:
        """Wraps the user's own part of a step."""
        self.is_in_step = True
        try:
            yield
        finally:
            self.is_in_step = False
            if (self._draws or self._runs_compiled()) and self._random is not None:
                self._state_after_draws = zlib.crc32(self._random.torch_states()[-1])

    def _runs_compiled(self) -> bool:
        return self._is_compiled or (self._check is not None and self._check.compiled_rounding > 0)

    def before_end(self) -> None:
        if self._check is not None:
            self._sync("the end of a run", waits=True)

    @contextmanager
    def hook(self, name: str, place: str | None = None, is_frequent: bool = False) -> Iterator[None]:
        """Collective. Wraps a hook of the user's that all ranks run between steps.

        After a frequent hook, replicated weights are compared only if their versions differ. An edit through `.data`
        raises no version, so it is found after the next infrequent hook.
        """
        if self.is_in_hook:
            yield
            return
        self._sync(f"the start of {name}")
        self.is_in_hook, self._serving.drew_differently = True, False
        versions, rates = self._new_parameters.versions(), self._hyperparameters.present()
        with self._gate.outside_lockstep(name, ends_with_barrier=True):
            try:
                yield
            finally:
                self.is_in_hook = False
            changes = self._new_parameters.versions() - versions, self._hyperparameters.present() - rates
            edited, rates_changes = map(
                set, zip(*self._sync(f"the end of {name}", news=changes, waits=not is_frequent))
            )
        where = f"{name}{call_sites.aside(place)}"
        if len(rates_changes) > 1:
            self._last_change = where
        if self._serving.drew_differently:
            broadcast_common(self._module, self._group, with_gradients=True)
        elif len(edited) > 1 or not is_frequent:
            self._serving.share_module_state()
            # Ranks with their own samples follow DDP, which does not synchronise frozen weights.
            self.compare_replicated_weights(f"after {where}", with_frozen=not self._context.splits_samples)
        if self._check is not None and name == "on_train_epoch_end":
            self._check.starts_epoch = True
        mirrors.check_all(self._context)

    def compare_replicated_weights(self, when: str, with_frozen: bool = False) -> None:
        """Collective. Raises if a trained, replicated weight differs between the ranks.

        A frozen weight may be a moving average that only the first rank updates, so it is broadcast instead.
        """
        named = [(name, p) for name, p in self._module.named_parameters() if p.requires_grad or with_frozen]
        known = {name: p for name, p in named if is_plain(p) and self._new_parameters.is_known(p)}
        sums = {name: on_host(p) for name, p in known.items() if p.numel()}
        first, *others = self._group.gather_objects(sums, "comparing the replicated weights")
        differing = [n for n in first if any(differ(first[n], other.get(n, first[n])) for other in others)]
        frozen = {known[name] for name in differing if name in known and not known[name].requires_grad}
        for name in differing:
            if name in known and known[name] not in frozen:
                self._reject_difference(f"values of {name} {when}")
        if differing:
            broadcast_common(self._module, self._group, skip=set(self._module.parameters()) - frozen)
            rank_zero_warn(
                f"The ranks of one replica had different values of {differing[0]}, which is frozen, {when}. All "
                "take the first one's from there on. If the steps use it, make every edit on all ranks."
            )

    def _reject_difference(self, what: str) -> None:
        self._group.health.fail(
            f"The ranks of one replica have different {what}, so they no longer train one model. Make every such "
            "change on all ranks, not under `is_global_zero`.",
            has_call_site=True,
        )

    def before_drawing(self, group: Group, graph_size: int = 0) -> None:
        """In a hook the ranks take the first one's random state. A step must not wait, so they compare afterwards."""
        if group is not self._group or self._random is None:
            return
        if self.is_in_hook:
            self._sync("drawing random numbers for a sharded tensor")
        else:
            self._draws = zlib.crc32(self._random.torch_states()[-1], self._draws)
            self._drawers = zlib.crc32(graph_size.to_bytes(8), self._drawers)

    def _sync(self, tag: str, has_new_parameters: bool = False, news: Any = None, waits: bool = False) -> list[Any]:
        """Exchanges and checks the reports, and returns each rank's `news`.

        Without `waits`, a GPU's records are checked later.
        """
        digest = 0 if self._random is None else self._random.digest()
        mine = _Report(
            random_state=digest,
            has_drawn=digest != self._digest,
            edits=effects.checksum(self.edits),
            draws=self._draws,
            drawers=self._drawers,
            state_after_draws=self._state_after_draws,
            is_compiled=self._runs_compiled(),
            records=[] if self._check is None else self._check.checksums(waits),
            hyperparameters=self._hyperparameters.take_used(),
            has_new_parameters=has_new_parameters,
            news=news,
        )
        self._draws = self._drawers = 0
        told = profiling.timed("comparing the ranks", self._gate.gather_in_replica, tuple(mine), tag)
        first, *others = by_rank = [_Report(*each) for each in told]
        self._is_compiled = any(each.is_compiled for each in by_rank)
        if any(other.edits != first.edits for other in others):
            self._reject_edits()
        self.edits.clear()
        self.call_sites.clear()
        if not all(self._have_drawn_alike(first, other) for other in others):
            self._group.health.fail(
                "In the last step, some ranks drew random numbers that the others did not, so dropout or other noise "
                "on sharded tensors differed between them. Give the code that runs on some ranks only a "
                "`torch.Generator` of its own, or move it to a hook."
            )
        if any(other.hyperparameters != first.hyperparameters for other in others):
            cause = f"after {self._last_change}" if self._last_change else "in the last update"
            self._reject_difference(f"learning rates, weight decays or momenta {cause}")
        differing = [other for other in others if other.random_state != first.random_state]
        if differing and self._random is not None:
            self._random.share(self._group, tag)
            self._serving.drew_differently |= any(other.has_drawn for other in differing)
        self._digest = first.random_state
        if any(each.has_new_parameters for each in by_rank):
            self._new_parameters.share_in_replica(self._group)
        if self._check is not None:
            self._check.compare([each.records for each in by_rank])
            if self._is_compiled and first.hyperparameters and self._gate.mesh.is_deterministic:  # after an update
                self._undo_drift()
        return [each.news for each in by_rank]

    def _undo_drift(self) -> None:
        """Broadcasts the replicated weights, since each rank's compiled kernels may round differently.

        On accelerators the gradients of those weights are averaged instead.
        """
        weights = self._new_parameters.replicated_and_trained()
        if self._group.all_equal(" ".join(weights), "listing the weights"):
            broadcast_packed(weights.values(), self._group, "sending the first rank's replicated weights")
        else:
            broadcast_common(self._module, self._group)

    def _have_drawn_alike(self, first: _Report, other: _Report) -> bool:
        """Compares two ranks' draws.

        If they broke their graphs at different points, only the final state is comparable.
        """
        if first.drawers == other.drawers or not self._is_compiled:
            return first.draws == other.draws
        return first.state_after_draws == other.state_after_draws

    def _reject_edits(self) -> None:
        mine = self.edits, self.call_sites
        by_rank, where = zip(*self._group.gather_objects(mine, "comparing the edits of sharded tensors"))
        label, counts = effects.first_difference(by_rank)
        place = where[counts.index(max(counts))].get(label)
        self._group.health.fail(
            f"The ranks of one replica edited {label} {counts} times{call_sites.aside(place)}. It is sharded, so an "
            "edit on some ranks changes only some of it. Make every edit on all ranks, not under `is_global_zero`. "
            "To divide an optimizer's work among the ranks, use shard_optimizer=True.",
            has_call_site=place is not None,
        )
