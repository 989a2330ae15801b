"""Splits the user's own `DistributedSampler`s by replica, before their length can go into a schedule.

A sampler for a loop of the user's stays split by process, since that loop may end in a sum over all processes.
"""

import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, DistributedSampler

from lightning_mp._compat.notices import rank_zero_info
from lightning_mp._compat.patches import Patches
from lightning_mp.comm import call_sites
from lightning_mp.integrations.trainer.running_hook import Hook
from lightning_mp.integrations.trainer.world_size import TrackedInt
from lightning_mp.run.samplers import REMEDY, rank_of_replica, samplers_for, split_by_replica

if TYPE_CHECKING:
    from lightning_mp.integrations.trainer.strategy import HybridParallelStrategy


def _around_construction(patches: Patches, construct: Callable) -> None:
    """Makes `DistributedSampler.__init__` call `construct(init, sampler, num_replicas, rank)`.

    That must call `init(num_replicas, rank)` with the numbers that the sampler is to get.
    """

    def wrapped(
        init: Callable, sampler: Any, dataset: Any, num_replicas: Any = None, rank: Any = None, *rest: Any, **named: Any
    ) -> None:
        construct(lambda *numbers: init(sampler, dataset, *numbers, *rest, **named), sampler, num_replicas, rank)

    patches.wrap(DistributedSampler, "__init__", lambda init: partial(wrapped, init))


def patch_before_call(replicas: int, processes: int, global_rank: int) -> Patches:
    """Gives the replica's rank to samplers that a script makes for the number of replicas before a Trainer call."""

    def construct(init: Callable, sampler: Any, num_replicas: Any, rank: Any) -> None:
        init(num_replicas and num_replicas.real, rank_of_replica(num_replicas, rank, replicas, processes, global_rank))

    patches = Patches()
    _around_construction(patches, construct)
    return patches


class OwnSamplers:
    """Follows the samplers during one Trainer call in which ranks may share a replica."""

    def __init__(self, patches: Patches, trainer: Trainer, strategy: "HybridParallelStrategy") -> None:
        self._trainer, self._strategy, self._habits = trainer, strategy, strategy._habits
        self._processes = strategy._process_count
        # These hold the samplers by their ids: those made during the call, and those split by replica by this class.
        self._made = weakref.WeakValueDictionary[int, DistributedSampler]()
        self._changed = weakref.WeakValueDictionary[int, DistributedSampler]()
        _around_construction(patches, self._construct)
        patches.wrap(DistributedSampler, "__iter__", self._noting_iteration)
        for cls in (DistributedSampler, DataLoader):
            patches.wrap(cls, "__len__", self._splitting_first)

    def _construct(self, init: Callable, sampler: DistributedSampler, num_replicas: Any, rank: Any) -> None:
        hook, global_rank, replicas = self._habits.hook, self._strategy.global_rank, self._strategy._replica_count
        self._made[id(sampler)], is_default = sampler, num_replicas is None
        if isinstance(rank, TrackedInt):
            rank.reading.is_counted, rank = False, rank.real
        if isinstance(num_replicas, TrackedInt):
            # A hook that sets nothing up makes the sampler for a loop of its own, which all processes share.
            is_own = bool(hook.name) and not hook.sets_up and rank in (None, global_rank)
            num_replicas.reading.is_counted &= not is_own or num_replicas.real == self._processes
            num_replicas = self._processes if is_own else num_replicas.real
        if replicas:
            if is_default and hook.makes_loaders_or_optimizers and not self._habits.is_choosing:
                num_replicas = replicas
            rank = rank_of_replica(num_replicas, rank, replicas, self._processes, global_rank)
        init(num_replicas, rank)
        if replicas and num_replicas == replicas < self._processes and (is_default or hook.got_replicas_at):
            self._changed[id(sampler)] = sampler

    def _noting_iteration(self, iterate: Callable) -> Callable:
        def wrapped(sampler: DistributedSampler) -> Iterator:
            hook = self._habits.hook
            if hook.name and not hook.is_step:
                hook.has_own_sampler |= sampler.num_replicas == self._processes
                hook.has_changed_sampler |= id(sampler) in self._changed
                self._habits.has_had_own_sampler |= hook.has_own_sampler
            return iterate(sampler)

        return wrapped

    def _splitting_first(self, length: Callable) -> Callable:
        """Wraps `__len__`, so that a hook that sets up the run gets the length for one replica."""

        def wrapped(loader: Any) -> int:
            hook = self._habits.hook
            if hook.sets_up and hook.counts_replicas and samplers_for(self._processes, loader):
                if not self._habits.is_choosing:
                    self._split(loader)
                elif not hook.makes_loaders_or_optimizers:
                    self._habits.guessed_at = call_sites.users_call_site()
            return length(loader)

        return wrapped

    def _split(self, loader: Any) -> list[DistributedSampler]:
        replicas, replica = self._strategy.data_parallel_size, self._strategy.data_parallel_rank
        samplers = samplers_for(self._processes, loader) if replicas < self._processes else []
        with self._habits.back_in(Hook()):  # Splitting takes lengths and draws indices, which must not be noted.
            for sampler in samplers:
                split_by_replica(loader, sampler, replicas, replica)
                self._changed[id(sampler)] = sampler
        return samplers

    def split_for_loop(self, loader: Any) -> None:
        """Splits the samplers of a loader that the Trainer is about to use.

        For a sampler from before the call, nothing shows whether the script has already taken its length.
        """
        for sampler in self._split(loader):
            if id(sampler) in self._made or not self._trainer.training:
                continue
            fact = f"{type(sampler).__name__} was made for all processes before this call, and is split by replica"
            counts_epochs = self._trainer.max_epochs != -1  # A schedule that only follows `max_steps` needs no length.
            if counts_epochs and any(config.interval == "step" for config in self._trainer.lr_scheduler_configs):
                raise ValueError(
                    f"{fact} only now. So a `len(loader)` from before was too small, and the learning rate's schedule "
                    f"may be built on it. {REMEDY} Or base the schedule on `trainer.estimated_stepping_batches`."
                )
            rank_zero_info(f"{fact} from here on. A `len(loader)` that was taken before the call is too small.")
