"""Code that was written for DDP takes every process for a replica. This makes it right where ranks share one.

In the user's code `trainer.world_size` counts replicas, as it would under DDP on one device for each. It counts
processes only once a hook has dealt with them itself, by a collective over all of them or by dividing work
among them. mixing.py refuses code that mixes the two meanings.
"""

import math
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Trainer
from torch.utils.data import DistributedSampler

from lightning_mp._compat.distributed import around_world_size
from lightning_mp._compat.notices import rank_zero_warn
from lightning_mp._compat.patches import Patches
from lightning_mp.comm import places
from lightning_mp.integrations.trainer.mixing import Mixing
from lightning_mp.integrations.trainer.running_hook import Hook
from lightning_mp.integrations.trainer.world_size import Reading, TrackedInt
from lightning_mp.run.samplers import rank_of_replica

_USE_REPLICAS = "use `trainer.strategy.data_parallel_size`, and `data_parallel_rank` in place of the global rank"


class Habits:
    """What the script has been told about the ranks. Each strategy has one, whose patches last for a Trainer call."""

    knows_world_size = False  # the script has asked for it
    knows_rank = False  # the script has read the global rank where it may make its data
    is_told_distributed = False  # it has found `world_size > 1`, and so expects a leading axis from `all_gather`
    has_counted_processes = False  # it has asked torch.distributed for their number, and may have stored that
    has_redirected = False  # an all-reduce of its own over all processes has run over the replicas
    has_had_own_sampler = False  # a hook has, in any call
    guessed_at: str | None = None  # a place that has counted processes before "auto" chose the mesh
    samplers: Any = None  # the `OwnSamplers` of the Trainer call
    _has_warned = frozenset[str]()
    _strategy: Any = None  # during a Trainer call
    _before_call: Callable[[], Any] | None = None  # undoes the patch that a read before the call has made

    def __init__(self, kept_from: str | None = None, **known: Any) -> None:
        vars(self).update(known)
        self.hook, self.mixing = Hook(), Mixing(kept_from)

    def summary(self) -> dict[str, Any]:
        """Returns the arguments for a copy, such as a spawned process gets."""
        known = {name: getattr(self, name) for name in ("knows_world_size", "knows_rank", "guessed_at")}
        return known | {"kept_from": self.mixing.kept_from()}

    @property
    def is_choosing(self) -> bool:
        """Under "auto", `setup` and one call of a loader hook come before the choice of the mesh."""
        return self._strategy._config.is_auto and self._strategy._call is None

    def watch(self, patches: Patches, trainer: Trainer) -> bool:
        """Returns False, and patches nothing, if every process is a replica."""
        if self._before_call is not None:
            self._before_call()
        strategy: Any = trainer.strategy
        if count_processes(strategy) in (1, count_replicas(strategy)):
            return False
        patches.set(self, "_strategy", strategy)
        patches.on_undo(setattr, self, "hook", Hook())
        patches.wrap(trainer.profiler, "profile", self._following_hooks)  # type: ignore[attr-defined]
        around_world_size(patches, self._torchs_world_size)
        for name in ("num_devices", "num_nodes"):
            patches.set(type(trainer), name, self._factor_of_world_size(trainer, name))
        return True

    # Hooks

    def _following_hooks(self, profile: Callable) -> Callable:
        """Lightning enters its profiler for each hook and step, with a name such as "[Callback]Timer.on_fit_start"."""
        return lambda action: self._in_hook(action, profile(action)) if action.startswith("[") else profile(action)

    @contextmanager
    def _in_hook(self, action: str, profiled: AbstractContextManager) -> Iterator[Any]:
        outer, hook = self.hook, Hook(action.rpartition(".")[2], calls_alone=self._calls_alone())
        self.hook = hook
        try:
            with profiled as entered, nullcontext() if hook.is_frequent else self._noting_torchs_rank():
                yield entered
        except (LookupError, ValueError, AssertionError) as error:
            is_beyond = hook.readings and self._strategy.global_rank >= (count_replicas(self._strategy) or 0)
            if not is_beyond or "data_parallel_" in str(error):
                raise
            place = hook.got_replicas_at or hook.readings[-1].place
            raise ValueError(
                f"{hook.name} has failed on rank {self._strategy.global_rank}: {error!r}. {place} has "
                f"been given the number of replicas as the world size. If that is the cause, {_USE_REPLICAS}."
            ) from error
        finally:
            self.hook = outer
        if hook.readings or hook.process_readings or hook.rank_readings or hook.over_processes_at:
            self.mixing.after_hook(hook, count_replicas(self._strategy) or 1)

    def _calls_alone(self) -> int:
        gate = self.gate()
        return 0 if gate is None else gate.calls_alone

    def gate(self) -> Any:
        call = self._strategy and self._strategy._call
        return call and call.engine.serving and call.engine.serving.gate

    def _has_run_alone(self, hook: Hook) -> bool:
        return hook.has_run_alone if hook.calls_alone is None else self._calls_alone() > hook.calls_alone

    def origin(self) -> Hook | None:
        """The running hook as it is now, for a value that it has made.

        None where the ranks of a replica have worked on one batch: in a step, and in a hook of each batch, unless that
        has a loop of its own.
        """
        hook = self.hook
        if hook.is_step or (hook.is_frequent and not (hook.has_own_sampler or self._has_run_alone(hook))):
            return None
        return replace(hook, has_run_alone=self._has_run_alone(hook), calls_alone=None)

    def back_in(self, origin: Hook | None) -> Patches:
        """Makes `origin` the running hook again, while a value that it has made is reduced."""
        patches = Patches()
        patches.set(self, "hook", origin or Hook("training_step"))
        return patches

    # The numbers

    def rank(self, strategy: Any, rank: int, reader: FrameType) -> int:
        """Returns `rank` for the code in `reader`, and notes that it may split data or work by it."""
        hook = self.hook
        if hook.is_frequent if hook.name else strategy._mesh is not None:
            return rank
        while reader.f_code.co_name in ("global_rank", "local_rank") and reader.f_back is not None:
            reader = reader.f_back  # from the Trainer's and the module's own properties
        if not places.is_users(reader):
            return rank
        self.knows_rank |= hook.sets_up or not hook.name
        if not hook.name:
            return rank
        hook.rank_readings.append(reading := Reading(places.place_of(reader)))
        return rank if hook.sets_up else TrackedInt.of(rank, reading)

    def world_size(self, strategy: Any, processes: int, reader: FrameType) -> int:
        """Returns the world size that the code in `reader` is to be given."""
        if reader.f_code.co_name == "world_size" and not places.is_users(reader) and reader.f_back is not None:
            reader = reader.f_back  # from the Trainer's own property
        if not places.is_users(reader) or processes == 1 or (replicas := count_replicas(strategy)) == processes:
            return processes
        place, hook = places.place_of(reader), self.hook
        is_before_call = self._strategy is None and strategy._mesh is None
        self.knows_world_size = True
        if self._strategy is None and not is_before_call:  # scripts evaluate and gather by hand after a call
            self.warn(
                "world_size",
                f"{place} reads `world_size` after a Trainer call, where it counts all processes, though "
                f"several of them share a replica. To count batches or samples there, {_USE_REPLICAS}.",
            )
            return processes
        if not hook.sets_up and any(_is_in_expression(each, reader) for each in hook.rank_readings):
            hook.split_readings.append(reading := Reading(place))  # `prompts[rank::world_size]` divides the work
            return TrackedInt.of(processes, reading)
        if not hook.counts_replicas and not hook.over_replicas_at:
            return self._processes(processes, place)
        if replicas is None:
            self.guessed_at = place
            return processes
        if is_before_call and self._before_call is None and strategy.global_rank > 0:
            _pair_with_replicas(patches := Patches(), replicas, processes, strategy.global_rank)
            self._before_call = weakref.finalize(self, patches.undo)
        self.mixing.follow(reading := Reading(place, partial(self._for_guards, replicas, processes)))
        if hook.name:
            hook.readings.append(reading)
        return TrackedInt.of(replicas, reading)

    def _processes(self, processes: int, place: str) -> int:
        if not self.hook.name:
            return processes
        self.hook.process_readings.append(reading := Reading(place, partial(self._for_guards, processes, processes)))
        return TrackedInt.of(processes, reading)

    def _for_guards(self, given: int, processes: int) -> int:
        """A test such as `world_size > 1` is answered for the processes.

        It is answered as `given` where it may choose a sampler, or ask whether an `all_gather` has added an axis.
        """
        hook = self.hook
        is_told = bool(hook.name) and not (hook.makes_loaders_or_optimizers or hook.has_gathered_from_one)
        self.is_told_distributed |= is_told
        return processes if is_told else given

    def check_choice(self, strategy: Any) -> None:
        """Raises if "auto" has chosen fewer replicas than the script was told of before the choice."""
        place, self.guessed_at = self.guessed_at, None
        if place is not None and strategy.data_parallel_size < count_processes(strategy):
            raise ValueError(
                f"{place} has counted on {count_processes(strategy)} replicas, but model_parallel_size='auto' has "
                f"chosen {strategy.data_parallel_size} after the `setup` hooks. Move that code to a later hook, such "
                "as `train_dataloader` or `configure_optimizers`, or give model_parallel_size as a number."
            )

    def _factor_of_world_size(self, trainer: Trainer, name: str) -> property:
        """Scripts also write the world size as `num_devices * num_nodes`."""
        original = getattr(type(trainer), name)

        def read(each: Trainer) -> int:
            if each is not trainer or not places.is_users(reader := sys._getframe(1)):
                return original.__get__(each)
            if (strategy := self._strategy).num_nodes == 1:
                return 1 if name == "num_nodes" else self.world_size(strategy, count_processes(strategy), reader)
            size = self.world_size(strategy, count_processes(strategy), reader)
            nodes = math.gcd(size, strategy.num_nodes)
            return nodes if name == "num_nodes" else size // nodes

        return property(read)

    def _torchs_world_size(self, size: int, group: Any, reader: FrameType) -> int:
        """`dist.get_world_size()` serves the user's collectives, so it usually counts processes."""
        strategy, hook = self._strategy, self.hook
        if group not in (None, dist.group.WORLD) or not places.is_users(reader):
            return size
        if group is None and (hook.makes_loaders_or_optimizers or hook.is_redirected):
            return self.world_size(strategy, size, reader)
        self.has_counted_processes |= not hook.over_processes_at
        self.knows_world_size |= hook.sets_up
        if group is not None and not hook.is_redirected:
            hook.has_asked_world = True
            return size
        return self._processes(size, places.place_of(reader))

    def _noting_torchs_rank(self) -> Patches:
        patches, get_rank = Patches(), dist.get_rank

        def wrapped(group: Any = None) -> int:
            return self.rank(self._strategy, get_rank(), sys._getframe(1)) if group is None else get_rank(group)

        patches.set(dist, "get_rank", wrapped)
        return patches

    def note_combining(self, over_processes: bool) -> None:
        """The user's code has asked Lightning for a sum or a gather, and may divide its result by the world size."""
        if self.hook.name:
            place = next(map(places.place_of, filter(places.is_users, places.stack())), self.hook.name)
            setattr(self.hook, "over_processes_at" if over_processes else "over_replicas_at", place)

    def warn(self, habit: str, message: str) -> None:
        """Warns once for each habit."""
        if habit not in self._has_warned:
            self._has_warned |= {habit}
            rank_zero_warn(message)


def _is_in_expression(rank: Reading, frame: FrameType) -> bool:
    """Whether the frame is evaluating an expression with this rank: its number lives, but is in no variable."""
    if not rank.holders or rank.place.rpartition(":")[0] != frame.f_code.co_filename:
        return False
    values = list(frame.f_locals.values())
    values += [each for value in values for each in getattr(value, "__dict__", {}).values()]
    return not any(isinstance(value, TrackedInt) and value.reading is rank for value in values)


def count_processes(strategy: Any) -> int:
    return strategy.num_processes * strategy.num_nodes


def count_replicas(strategy: Any) -> int | None:
    """Returns None until "auto" has chosen the mesh."""
    config = strategy._config
    if config.is_auto and not config.layerwise and strategy._auto.size is None:
        return config.data_parallel_size
    return strategy.data_parallel_size


def _pair_with_replicas(patches: Patches, replicas: int, processes: int, global_rank: int) -> None:
    """Gives the replica's rank to samplers that are made for the replicas before a Trainer call."""
    init = DistributedSampler.__init__

    def wrapped(
        sampler: Any, dataset: Any, num_replicas: Any = None, rank: Any = None, *rest: Any, **named: Any
    ) -> None:
        rank = rank_of_replica(num_replicas, rank, replicas, processes, global_rank)
        init(sampler, dataset, num_replicas and num_replicas.real, rank, *rest, **named)

    patches.set(DistributedSampler, "__init__", wrapped)
