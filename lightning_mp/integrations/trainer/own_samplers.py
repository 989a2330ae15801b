"""Splits the user's own `DistributedSampler`s by replica, before their length can go into a schedule.

One that serves a loop of the user's stays split by process, since that loop may end in a sum over all processes.
"""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, DistributedSampler

from lightning_mp._compat.notices import rank_zero_info
from lightning_mp._compat.patches import Patches
from lightning_mp.comm import places
from lightning_mp.integrations.trainer.habits import Habits, count_processes, count_replicas
from lightning_mp.integrations.trainer.running_hook import Hook
from lightning_mp.integrations.trainer.world_size import TrackedInt
from lightning_mp.run.samplers import REMEDY, rank_of_replica, samplers_for, split_by_replica


class OwnSamplers:
    """Follows the samplers during one Trainer call in which ranks may share a replica."""

    def __init__(self, patches: Patches, trainer: Trainer, habits: Habits) -> None:
        self._trainer, self._habits = trainer, habits
        self._strategy: Any = trainer.strategy
        self._processes = count_processes(self._strategy)
        self._made = weakref.WeakValueDictionary[int, DistributedSampler]()  # during the call, by their ids
        self._changed = weakref.WeakValueDictionary[int, DistributedSampler]()  # from processes to replicas
        patches.wrap(DistributedSampler, "__init__", self._making)
        patches.wrap(DistributedSampler, "__iter__", self._iterating)
        for cls in (DistributedSampler, DataLoader):
            patches.wrap(cls, "__len__", self._splitting_first)

    def _making(self, init: Callable) -> Callable:
        def wrapped(
            sampler: Any, dataset: Any, num_replicas: Any = None, rank: Any = None, *rest: Any, **named: Any
        ) -> None:
            self._made[id(sampler)], hook, asked = sampler, self._habits.hook, num_replicas
            if isinstance(rank, TrackedInt):
                rank.reading.is_counted, rank = False, rank.real
            if isinstance(asked, TrackedInt):  # a hook that sets nothing up makes the sampler for its own loop
                is_own = bool(hook.name) and not hook.sets_up and rank in (None, self._strategy.global_rank)
                asked.reading.is_counted &= not is_own or asked.real == self._processes
                asked = num_replicas = self._processes if is_own else asked.real
            if replicas := count_replicas(self._strategy):
                if num_replicas is None and hook.makes_loaders_or_optimizers and not self._habits.is_choosing:
                    num_replicas = replicas
                rank = rank_of_replica(num_replicas, rank, replicas, self._processes, self._strategy.global_rank)
            init(sampler, dataset, num_replicas, rank, *rest, **named)
            if replicas and num_replicas == replicas < self._processes and (asked is None or hook.got_replicas_at):
                self._changed[id(sampler)] = sampler

        return wrapped

    def _iterating(self, iterate: Callable) -> Callable:
        def wrapped(sampler: DistributedSampler) -> Iterator:
            hook = self._habits.hook
            if hook.name and not hook.is_step:
                hook.has_own_sampler |= sampler.num_replicas == self._processes
                hook.has_changed_sampler |= id(sampler) in self._changed
                self._habits.has_had_own_sampler |= hook.has_own_sampler
            return iterate(sampler)

        return wrapped

    def _splitting_first(self, length: Callable) -> Callable:
        def wrapped(loader: Any) -> int:
            hook = self._habits.hook
            if hook.sets_up and hook.counts_replicas and samplers_for(self._processes, loader):
                if not self._habits.is_choosing:
                    self._split(loader)
                elif not hook.makes_loaders_or_optimizers:
                    self._habits.guessed_at = places.users_place()
            return length(loader)

        return wrapped

    def _split(self, loader: Any) -> list[DistributedSampler]:
        replicas, replica = self._strategy.data_parallel_size, self._strategy.data_parallel_rank
        samplers = samplers_for(self._processes, loader) if replicas < self._processes else []
        with self._habits.back_in(Hook()):  # splitting takes lengths and draws indices itself
            for sampler in samplers:
                split_by_replica(loader, sampler, replicas, replica)
                self._changed[id(sampler)] = sampler
        return samplers

    def split_for_loop(self, loader: Any) -> None:
        """Splits the samplers of a Trainer's loader. Nothing shows whether its length was taken before the call."""
        for sampler in self._split(loader):
            if id(sampler) in self._made or not self._trainer.training:
                continue
            fact = f"{type(sampler).__name__} was made for all processes before this call, and is split by replica"
            counts_epochs = self._trainer.max_epochs != -1  # a schedule for `max_steps` alone needs no length
            if counts_epochs and any(config.interval == "step" for config in self._trainer.lr_scheduler_configs):
                raise ValueError(
                    f"{fact} only now. So a `len(loader)` from before was too small, and the learning rate's schedule "
                    f"may be built on it. {REMEDY} Or base the schedule on `trainer.estimated_stepping_batches`."
                )
            rank_zero_info(f"{fact} from here on. A `len(loader)` that was taken before the call is too small.")
