"""Code that was written for DDP takes every process for a replica. This makes it right where ranks share one.

In the user's code `trainer.world_size` counts replicas, as it would under DDP on one device for each. It counts
processes only where that code deals with them itself: after its own collective over all of them, and in the hooks that
end an epoch or a run, where scripts evaluate and gather by hand. A hook that mixes the two meanings is an error.
"""

import math
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from torch.utils.data import DistributedSampler

from lightning_mp._compat.distributed import around_collectives
from lightning_mp._compat.notices import rank_zero_warn
from lightning_mp._compat.patches import Patches
from lightning_mp.comm import places
from lightning_mp.engine.samplers import rank_of_replica

_MEAN_THE_SAME = ("barrier", "monitored_barrier", "broadcast")  # whether or not ranks share their samples
_USE_REPLICAS = "use `trainer.strategy.data_parallel_size`, and `data_parallel_rank` in place of the global rank"


@dataclass
class Hook:
    """What the user's code has done so far in one call of a hook or a step. Outside any, the name is empty."""

    name: str = ""
    got_replicas_at: str | None = None  # the place that has been given the number of replicas as the world size
    got_processes_at: str | None = None
    uses_processes: bool = False  # it has run a collective over all of them
    has_own_sampler: bool = False  # it has iterated over a sampler that gives each process other samples
    has_changed_sampler: bool = False  # or over one that was made for the processes, and is split by replica
    has_run_alone: bool = False  # it has run a sharded module on inputs that only this rank has
    calls_alone: int | None = None  # the gate's count of such calls at the start, while the hook runs

    @property
    def is_step(self) -> bool:
        return self.name.endswith("_step")

    @property
    def is_frequent(self) -> bool:
        return self.is_step or any(word in self.name for word in ("batch", "backward", "grad"))

    @property
    def makes_loaders_or_optimizers(self) -> bool:
        return self.name.endswith("dataloader") or self.name == "configure_optimizers"

    @property
    def sets_up(self) -> bool:
        return self.makes_loaders_or_optimizers or self.name in ("setup", "configure_model", "on_fit_start")

    @property
    def counts_replicas(self) -> bool:
        is_an_end = self.name in ("", "teardown") or (self.name.endswith("end") and not self.is_frequent)
        return not (is_an_end or self.uses_processes or self.has_own_sampler)


class _Replicas(int):
    """The world size in a step. `if trainer.world_size > 1:` only compares and drops it, and so counts nothing."""

    if_only_compared: Callable[[], None]
    _is_compared = False

    def __gt__(self, other: int) -> bool:
        self._is_compared = True
        return int(self) > other

    def __eq__(self, other: object) -> bool:
        self._is_compared = True
        return int(self) == other

    __ne__, __hash__ = object.__ne__, int.__hash__

    def __le__(self, other: int) -> bool:
        return not self > other

    def __reduce__(self) -> tuple:
        return int, (int(self),)

    def __del__(self) -> None:
        if self._is_compared:
            self.if_only_compared()


class Habits:
    """A strategy has one. Its patches last for a Trainer call."""

    hook = Hook()
    knows_world_size = False  # the script has asked for it
    has_had_own_sampler = False  # a hook has, in any call
    guessed_at: str | None = None  # a place that has counted processes before "auto" chose the mesh
    samplers: Any = None  # the `OwnSamplers` of the Trainer call
    _has_warned = frozenset[str]()
    _strategy: Any = None  # during a Trainer call
    _before_call: Callable[[], Any] | None = None  # undoes the patch that a read before the call has made

    def __getstate__(self) -> dict[str, Any]:
        return {"knows_world_size": self.knows_world_size, "guessed_at": self.guessed_at}

    def watch(self, patches: Patches, trainer: Trainer) -> bool:
        """Returns False, and patches nothing, if every process is a replica."""
        if self._before_call is not None:
            self._before_call()
        strategy: Any = trainer.strategy
        if count_processes(strategy) in (1, count_replicas(strategy)):
            return False
        patches.set(self, "_strategy", strategy)
        patches.wrap(trainer.profiler, "profile", self._following_hooks)  # type: ignore[attr-defined]
        around_collectives(patches, self._collective)
        for name in ("all_gather", "all_gather_object"):
            patches.wrap(dist, name, self._with_room_for_all)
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
            with profiled as entered, self._with_torchs_world_size() if hook.sets_up else nullcontext():
                yield entered
        except (LookupError, ValueError, AssertionError) as error:
            is_beyond = hook.got_replicas_at and self._strategy.global_rank >= (count_replicas(self._strategy) or 0)
            if not is_beyond or "data_parallel_" in str(error):
                raise
            cause = f"{self._counted(hook)} If that is the cause, {_USE_REPLICAS}."
            raise ValueError(
                f"{hook.name} has failed on rank {self._strategy.global_rank}: {error!r}. {cause}"
            ) from error
        finally:
            self.hook = outer
        if hook.got_processes_at and not (hook.uses_processes or hook.has_own_sampler or self._has_run_alone(hook)):
            self._warn_of_processes(hook.got_processes_at)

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
        """Makes it the running hook again, for a later use of its value."""
        patches = Patches()
        patches.set(self, "hook", origin or Hook("training_step"))
        return patches

    # The numbers

    def world_size(self, strategy: Any, processes: int, reader: FrameType) -> int:
        """What the code in `reader` is to be given."""
        if reader.f_code.co_name == "world_size" and not places.is_users(reader) and reader.f_back is not None:
            reader = reader.f_back  # from the Trainer's own property
        if not places.is_users(reader) or processes == 1 or (replicas := count_replicas(strategy)) == processes:
            return processes
        place, hook = places.place_of(reader), self.hook
        is_before_call = self._strategy is None and strategy._mesh is None
        self.knows_world_size = True
        if not is_before_call and not hook.counts_replicas:
            if hook.name:
                hook.got_processes_at = place
            elif self._strategy is None:
                self._warn_of_processes(place)
            return processes
        if replicas is None:
            self.guessed_at = place
            return processes
        if hook.is_frequent:
            replicas = _Replicas(replicas)
            replicas.if_only_compared = partial(setattr, hook, "got_replicas_at", hook.got_replicas_at)
        if not is_before_call:
            hook.got_replicas_at = place
        elif self._before_call is None and strategy.global_rank > 0:
            _pair_with_replicas(patches := Patches(), replicas, processes, strategy.global_rank)
            self._before_call = weakref.finalize(self, patches.undo)
        return replicas

    def check_choice(self, strategy: Any) -> None:
        """Once "auto" has chosen the mesh."""
        place, self.guessed_at = self.guessed_at, None
        if place is not None and strategy.data_parallel_size < count_processes(strategy):
            raise ValueError(
                f"{place} has counted on {count_processes(strategy)} replicas, but model_parallel_size='auto' has "
                f"chosen {strategy.data_parallel_size} after the `setup` hooks. Move that code to a later hook, such "
                "as `train_dataloader` or `configure_optimizers`, or give model_parallel_size as a number."
            )

    def _factor_of_world_size(self, trainer: Trainer, name: str) -> property:
        """`num_devices * num_nodes` is another way to write it."""
        original = getattr(type(trainer), name)

        def read(each: Trainer) -> int:
            if each is not trainer or not places.is_users(reader := sys._getframe(1)):
                return original.__get__(each)
            strategy = self._strategy
            size = self.world_size(strategy, count_processes(strategy), reader)
            nodes = math.gcd(size, strategy.num_nodes)
            return nodes if name == "num_nodes" else size // nodes

        return property(read)

    def _with_torchs_world_size(self) -> Patches:
        """It serves the user's collectives, so it counts replicas only where loaders and optimizers are made."""
        patches, get_world_size = Patches(), dist.get_world_size

        def wrapped(group: Any = None) -> int:
            size = get_world_size(group)
            if group is not None or self._strategy is None or not places.is_users(reader := sys._getframe(1)):
                return size
            self.knows_world_size = True
            return self.world_size(self._strategy, size, reader) if self.hook.makes_loaders_or_optimizers else size

        patches.set(dist, "get_world_size", wrapped)
        return patches

    def _counted(self, hook: Hook) -> str:
        return (
            f"{hook.got_replicas_at} has been given {count_replicas(self._strategy)} as the world size, since that "
            f"is the number of replicas that the {count_processes(self._strategy)} processes form."
        )

    def _warn_of_processes(self, place: str) -> None:
        self._warn(
            "world_size",
            f"{place} reads `world_size` at the end of an epoch or a run, where it counts all processes, though "
            f"several of them share a replica. To count batches or samples there, {_USE_REPLICAS}.",
        )

    def _warn(self, habit: str, message: str) -> None:
        if habit not in self._has_warned:
            self._has_warned |= {habit}
            rank_zero_warn(message)

    # The user's own collectives

    def _with_room_for_all(self, gather: Callable) -> Callable:
        """A list for the results that has been sized by `trainer.world_size` gets an entry for each process."""

        def wrapped(*args: Any, **kwargs: Any) -> Any:
            strategy = None if torch.compiler.is_compiling() else self._strategy
            group = args[2] if len(args) > 2 else kwargs.get("group")
            results = args[0] if args else None
            is_short = strategy is not None and isinstance(results, list) and len(results) == count_replicas(strategy)
            if is_short and results and group in (None, dist.group.WORLD):
                like, missing = results[0], range(len(results), count_processes(strategy))
                results += [torch.empty_like(like) if isinstance(like, torch.Tensor) else None for _ in missing]
                self.hook.got_replicas_at = None
            return gather(*args, **kwargs)

        return wrapped

    def _collective(self, run: Callable, name: str, group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        strategy = self._strategy
        mesh = None if name in _MEAN_THE_SAME or strategy is None else strategy._mesh
        if mesh is not None and group.size() == mesh.world.size and group not in mesh.process_groups:
            caller = sys._getframe(2)
            while places.package_of(caller) in ("torch", "lightning_mp") and caller.f_back is not None:
                caller = caller.f_back
            if places.is_users(caller) and (count_replicas(strategy) or group.size()) < group.size():
                self._note_collective(f"{places.place_of(caller)} runs a collective ({name}) over all processes.")
        return run(group, *args, **kwargs)

    def _note_collective(self, fact: str) -> None:
        hook = self.hook
        if hook.got_replicas_at:
            raise ValueError(
                f"{fact} But {self._counted(hook)} Pass `group=trainer.strategy.data_parallel_group` to count each "
                "sample once, or use `torch.distributed.get_world_size(torch.distributed.group.WORLD)` there."
            )
        if hook.has_changed_sampler:
            raise ValueError(
                f"{fact} But this hook has used a sampler that is split by replica, so each sample would count once "
                "for every rank of its replica. Pass `group=trainer.strategy.data_parallel_group`."
            )
        hook.uses_processes = bool(hook.name)
        self._warn(
            "collective",
            f"{fact} The ranks of a replica have the same samples, so each would count that often, and a `world_size` "
            "that was read in an earlier hook counts only the replicas. Pass "
            "`group=trainer.strategy.data_parallel_group`, or use `self.all_gather`. But leave it as it is if it sums "
            "up a loop of your own, which has given each process other samples.",
        )


def count_processes(strategy: Any) -> int:
    return strategy.num_processes * strategy.num_nodes


def count_replicas(strategy: Any) -> int | None:
    """None until "auto" has chosen."""
    config = strategy._config
    if config.is_auto and not config.layerwise and strategy._auto.size is None:
        return config.data_parallel_size
    return strategy.data_parallel_size


def _pair_with_replicas(patches: Patches, replicas: int, processes: int, global_rank: int) -> None:
    """For the samplers that are made before a Trainer call."""
    init = DistributedSampler.__init__

    def wrapped(
        sampler: Any, dataset: Any, num_replicas: Any = None, rank: Any = None, *rest: Any, **named: Any
    ) -> None:
        rank = rank_of_replica(num_replicas, rank, replicas, processes, global_rank)
        init(sampler, dataset, num_replicas, rank, *rest, **named)

    patches.set(DistributedSampler, "__init__", wrapped)
