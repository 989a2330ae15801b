"""Code that was written for DDP takes every process for a replica. This file makes it right where ranks share one.

In the user's code `trainer.world_size` counts replicas, as it would under DDP with one device for each replica. It
counts processes only after a hook has run a collective over all of them, or has split work among them. The numbers
record their uses (world_size.py), and mixing.py rejects code that mixes the two meanings.
"""

import math
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from lightning.pytorch import Trainer

from lightning_mp._compat.distributed import around_world_size
from lightning_mp._compat.notices import rank_zero_warn
from lightning_mp._compat.patches import Patches
from lightning_mp._compat.trainer.hooks import around_each_hook
from lightning_mp.comm import call_sites
from lightning_mp.integrations.trainer import own_collectives
from lightning_mp.integrations.trainer.mixing import Mixing
from lightning_mp.integrations.trainer.own_samplers import OwnSamplers, patch_before_call
from lightning_mp.integrations.trainer.running_hook import Hook
from lightning_mp.integrations.trainer.world_size import Reading, TrackedInt
from lightning_mp.run.solo.gate import Gate

if TYPE_CHECKING:
    from lightning_mp.integrations.trainer.strategy import HybridParallelStrategy

_USE_REPLICAS = "use `trainer.strategy.data_parallel_size`, and `data_parallel_rank` in place of the global rank"


class Habits:
    """Answers the script's questions about the ranks, and remembers the answers. Each strategy has one."""

    def __init__(
        self,
        strategy: "HybridParallelStrategy",
        knows_world_size: bool = False,
        knows_rank: bool = False,
        guessed_at: str | None = None,
        kept_from: str | None = None,
    ) -> None:
        # A number that the script keeps refers to this object, and must not keep the strategy and its module alive.
        self._strategy: HybridParallelStrategy = weakref.proxy(strategy)
        self.hook, self.mixing = Hook(), Mixing(kept_from)
        self.samplers: OwnSamplers | None = None  # It is set during a Trainer call in which ranks may share a replica.
        self.knows_world_size = knows_world_size
        self.knows_rank = knows_rank  # The script has read the global rank where it may build its data.
        self.guessed_at = guessed_at  # This call site has counted processes before "auto" chose the mesh.
        self.is_told_distributed = False  # It has found `world_size > 1`, so it expects `all_gather` to add an axis.
        self.has_counted_processes = False  # It has called `dist.get_world_size()`, and may have stored the result.
        self.has_redirected = False  # An all-reduce that it wrote for all processes has run over the replicas.
        self.has_had_own_sampler = False  # Some hook has iterated over a sampler for all processes.
        self._warned = set[str]()
        self._undo_early_patch: Callable[[], Any] | None = None

    def summary(self) -> dict[str, Any]:
        """Returns the arguments from which a copy of the strategy, as in a spawned process, makes its `Habits`."""
        known = {name: getattr(self, name) for name in ("knows_world_size", "knows_rank", "guessed_at")}
        return known | {"kept_from": self.mixing.kept_from()}

    @property
    def is_choosing(self) -> bool:
        """It is True while "auto" has not chosen the mesh: in `setup`, and in one call of a loader hook."""
        return self._strategy._config.is_auto and self._strategy._call is None

    def watch(self, patches: Patches, trainer: Trainer) -> None:
        """Follows the script during a Trainer call. Nothing is patched if every process is a replica."""
        if self._undo_early_patch is not None:
            self._undo_early_patch()
        strategy = self._strategy
        if strategy._process_count in (1, strategy._replica_count):
            return
        patches.set(self, "samplers", OwnSamplers(patches, trainer, strategy))
        patches.on_undo(setattr, self, "hook", Hook())
        around_each_hook(patches, trainer, self._in_hook)
        around_world_size(patches, self._torchs_world_size)
        own_collectives.watch(patches, strategy)
        for name in ("num_devices", "num_nodes"):
            patches.set(type(trainer), name, self._factor_of_world_size(trainer, name))

    # Following the hooks

    @contextmanager
    def _in_hook(self, action: str, inner: AbstractContextManager) -> Iterator[Any]:
        outer, hook = self.hook, Hook(action.rpartition(".")[2], solo_calls_at_start=self._solo_calls())
        self.hook, strategy = hook, self._strategy
        try:
            with inner as entered, nullcontext() if hook.is_frequent else self._noting_torchs_rank():
                yield entered
        except (LookupError, ValueError, AssertionError) as error:
            # Code such as `data.chunk(world_size)[global_rank]` fails on the ranks beyond the number of replicas.
            readings = [each.call_site for each in hook.replica_readings]
            call_site = (hook.got_replicas_at or readings[-1]) if readings else hook.over_replicas_at
            if not call_site or strategy.global_rank < (strategy._replica_count or 0) or "data_parallel_" in str(error):
                raise
            raise ValueError(
                f"{hook.name} has failed on rank {strategy.global_rank}: {error!r}. {call_site} has "
                f"counted replicas, while the global rank counts processes. If that is the cause, {_USE_REPLICAS}."
            ) from error
        finally:
            self.hook = outer
        if hook.replica_readings or hook.process_readings or hook.rank_readings or hook.over_processes_at:
            self.mixing.after_hook(hook, strategy._replica_count or 1)

    def gate(self) -> Gate | None:
        call = self._strategy._call
        serving = None if call is None or self.samplers is None else call.engine.serving
        return None if serving is None else serving.gate

    def _solo_calls(self) -> int:
        gate = self.gate()
        return 0 if gate is None else gate.solo_calls

    def _has_run_solo(self, hook: Hook) -> bool:
        return hook.has_run_solo if hook.solo_calls_at_start is None else self._solo_calls() > hook.solo_calls_at_start

    def origin(self) -> Hook | None:
        """Returns a snapshot of the running hook, which describes a value that the hook has just computed.

        The result is None where the ranks of a replica are known to have worked on one batch: in a step, and in a
        per-batch hook that has no loop of its own.
        """
        hook = self.hook
        if hook.is_step or (hook.is_frequent and not (hook.has_own_sampler or self._has_run_solo(hook))):
            return None
        return replace(hook, has_run_solo=self._has_run_solo(hook), solo_calls_at_start=None)

    def back_in(self, origin: Hook | None) -> Patches:
        """Makes `origin` the running hook again, while a value that it has computed is reduced."""
        patches = Patches()
        patches.set(self, "hook", origin or Hook("training_step"))
        return patches

    def note_combining(self, over_processes: bool) -> None:
        """Notes that the user's code has asked Lightning for a sum or a gather, which it may divide by a size."""
        if self.hook.name:
            call_site = next(
                map(call_sites.call_site_of, filter(call_sites.is_users, call_sites.stack())), self.hook.name
            )
            setattr(self.hook, "over_processes_at" if over_processes else "over_replicas_at", call_site)

    def warn(self, habit: str, message: str) -> None:
        """Warns once for each habit."""
        if habit not in self._warned:
            self._warned.add(habit)
            rank_zero_warn(message)

    # The rank

    def rank(self, rank: int, reader: FrameType) -> int:
        """Returns `rank` for the code in the frame `reader`, and notes that this code may split data or work by it."""
        hook = self.hook
        if hook.is_frequent if hook.name else self._strategy._mesh is not None:
            return rank
        while reader.f_code.co_name in ("global_rank", "local_rank") and reader.f_back is not None:
            reader = reader.f_back  # The Trainer and the module have properties that pass the question on.
        if not call_sites.is_users(reader):
            return rank
        self.knows_rank |= hook.sets_up or not hook.name
        if not hook.name:
            return rank
        hook.rank_readings.append(reading := Reading(call_sites.call_site_of(reader)))
        return rank if hook.sets_up else TrackedInt.of(rank, reading)

    def _noting_torchs_rank(self) -> Patches:
        patches, get_rank = Patches(), dist.get_rank

        def wrapped(group: Any = None) -> int:
            return self.rank(get_rank(), sys._getframe(1)) if group is None else get_rank(group)

        patches.set(dist, "get_rank", wrapped)
        return patches

    # The world size

    def world_size(self, processes: int, reader: FrameType) -> int:
        """Returns the world size that the code in the frame `reader` is to be given."""
        strategy, hook = self._strategy, self.hook
        if reader.f_code.co_name == "world_size" and not call_sites.is_users(reader) and reader.f_back is not None:
            reader = reader.f_back  # The Trainer has a property that passes the question on.
        if not call_sites.is_users(reader) or processes == 1 or (replicas := strategy._replica_count) == processes:
            return processes
        call_site, is_in_call = call_sites.call_site_of(reader), self.samplers is not None
        self.knows_world_size = True
        if not is_in_call and strategy._mesh is not None:  # After a call, scripts evaluate and gather by hand.
            self.warn(
                "world_size",
                f"{call_site} reads `world_size` after a Trainer call, where it counts all processes, though "
                f"several of them share a replica. To count batches or samples there, {_USE_REPLICAS}.",
            )
            return processes
        if not hook.sets_up and any(each.is_in_expression_of(reader) for each in hook.rank_readings):
            hook.split_readings.append(reading := Reading(call_site))  # `prompts[rank::world_size]` splits the work.
            return TrackedInt.of(processes, reading)
        if not hook.counts_replicas and not hook.over_replicas_at:
            return self._tracked_processes(processes, call_site)
        if replicas is None:
            self.guessed_at = call_site
            return processes
        if not is_in_call and self._undo_early_patch is None and strategy.global_rank > 0:
            patches = patch_before_call(replicas, processes, strategy.global_rank)
            self._undo_early_patch = weakref.finalize(self, patches.undo)
        self.mixing.follow(reading := Reading(call_site, partial(self._for_guards, replicas, processes)))
        if hook.name:
            hook.replica_readings.append(reading)
        return TrackedInt.of(replicas, reading)

    def _tracked_processes(self, processes: int, call_site: str) -> int:
        if not self.hook.name:
            return processes
        reading = Reading(call_site, partial(self._for_guards, processes, processes))
        self.hook.process_readings.append(reading)
        return TrackedInt.of(processes, reading)

    def _for_guards(self, given: int, processes: int) -> int:
        """Returns the number by which a test such as `world_size > 1` is answered.

        That is the number of processes, since such a test guards barriers. But it is the `given` number where the test
        may choose a sampler, or may ask whether an `all_gather` has added an axis.
        """
        hook = self.hook
        is_told = bool(hook.name) and not (hook.makes_loaders_or_optimizers or hook.has_gathered_from_one)
        self.is_told_distributed |= is_told
        return processes if is_told else given

    def _factor_of_world_size(self, trainer: Trainer, name: str) -> property:
        """Returns a property for `num_devices` or `num_nodes`, whose product scripts take for the world size."""
        original, strategy = getattr(type(trainer), name), self._strategy

        def read(each: Trainer) -> int:
            if each is not trainer or not call_sites.is_users(reader := sys._getframe(1)):
                return original.__get__(each)
            if strategy.num_nodes == 1:
                return 1 if name == "num_nodes" else self.world_size(strategy._process_count, reader)
            size = self.world_size(strategy._process_count, reader)
            nodes = math.gcd(size, strategy.num_nodes)
            return nodes if name == "num_nodes" else size // nodes

        return property(read)

    def _torchs_world_size(self, size: int, group: Any, reader: FrameType) -> int:
        """Answers `dist.get_world_size()`. It serves the user's own collectives, so it usually counts processes."""
        hook = self.hook
        if group not in (None, dist.group.WORLD) or not call_sites.is_users(reader):
            return size
        if group is None and (hook.makes_loaders_or_optimizers or hook.is_redirected):
            return self.world_size(size, reader)
        self.has_counted_processes |= not hook.over_processes_at
        self.knows_world_size |= hook.sets_up
        if group is not None and not hook.is_redirected:
            hook.has_asked_world = True
            return size
        return self._tracked_processes(size, call_sites.call_site_of(reader))

    def check_choice(self) -> None:
        """Raises if "auto" has chosen fewer replicas than the script was told of before the choice."""
        call_site, self.guessed_at = self.guessed_at, None
        processes, replicas = self._strategy._process_count, self._strategy.data_parallel_size
        if call_site is not None and replicas < processes:
            raise ValueError(
                f"{call_site} has counted on {processes} replicas, but model_parallel_size='auto' has chosen "
                f"{replicas} after the `setup` hooks. Move that code to a later hook, such as `train_dataloader` or "
                "`configure_optimizers`, or give model_parallel_size as a number."
            )
