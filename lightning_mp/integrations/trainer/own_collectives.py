"""Watches the collectives that the user's own code runs over all processes, where several ranks share a replica.

They keep their meaning, with a warning. But a script that has been given the number of replicas as the world size
would divide by the wrong number. If the hook has just read it, its all-reduce runs over the replicas where that loses
nothing. Anything else is an error.
"""

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from lightning_mp._compat.autograd import forward_grad_enabled, in_backward_pass
from lightning_mp.comm import places
from lightning_mp.integrations.trainer.habits import Habits, count_replicas

_MEAN_THE_SAME = ("barrier", "monitored_barrier", "broadcast")  # whether or not ranks share their samples
_LISTS_OF_RESULTS = {"all_gather": "tensor_list", "all_gather_object": "object_list"}  # of torch.distributed
_USE_GROUP = "Pass `group=trainer.strategy.data_parallel_group`"


def run_collective(strategy: Any, run: Callable, name: str, group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
    """Takes the place of each method of a process group. `run` is the method."""
    mesh, habits = strategy._mesh, strategy._habits
    if name in _MEAN_THE_SAME or mesh is None or group.size() != mesh.world.size or group in mesh.process_groups:
        return run(group, *args, **kwargs)
    (caller, results), replicas = _caller_and_results(), count_replicas(strategy) or group.size()
    if replicas == group.size() or not places.is_users(caller):
        return run(group, *args, **kwargs)
    fact = f"{places.place_of(caller)} runs a collective ({name}) over all processes."
    if name == "allreduce" and _is_meant_for_replicas(strategy, args[0]):
        habits.hook.has_summed_over_replicas, cause = True, habits.explain(habits.hook.got_replicas_at)
        habits.warn("collective", f"{fact} But {cause} So it runs over the replicas. {_USE_GROUP} to say so.")
        return run(mesh.users_groups["data"], *args, **kwargs)
    if isinstance(results, list) and len(results) == replicas:  # `trainer.world_size` has sized the list
        like, missing = results[0], range(replicas, group.size())
        results += [torch.empty_like(like) if isinstance(like, torch.Tensor) else None for _ in missing]
        for reading in habits.hook.readings:
            reading.is_counted = False
    _check_and_warn(habits, fact)
    return run(group, *args, **kwargs)


def _caller_and_results() -> tuple[FrameType, Any]:
    """The first frame outside torch, and the list that it has passed to an all-gather."""
    caller, results = sys._getframe(1), None
    while places.package_of(caller) in ("torch", "lightning_mp") and caller.f_back is not None:
        if argument := _LISTS_OF_RESULTS.get(caller.f_code.co_name):
            results = caller.f_locals.get(argument)
        caller = caller.f_back
    return caller, results


def _is_meant_for_replicas(strategy: Any, tensors: Any) -> bool:
    """Collective. Whether the hook counts replicas on every rank, and the ranks of a replica have equal values.

    An autograd Function is left out, since its forward and backward passes would have to decide alike.
    """
    is_in_function = in_backward_pass() or not (forward_grad_enabled() or torch.is_inference_mode_enabled())
    if is_in_function or threading.current_thread() is not threading.main_thread() or strategy._habits.is_choosing:
        return False
    habits, tag = strategy._habits, "an all-reduce over all processes"
    agrees = habits.hook.got_replicas_at and habits.hook.counts_replicas and not habits.has_counted_processes
    if strategy._mesh.world.any([not agrees], tag)[0]:
        return False
    return strategy._counting.are_copies(tensors if isinstance(tensors, list) else [tensors], tag)


def _check_and_warn(habits: Habits, fact: str) -> None:
    hook = habits.hook
    if place := habits.has_replicas_from:
        raise ValueError(
            f"{fact} But {habits.explain(place)} {_USE_GROUP} to count each sample once. Or say what that line means, "
            "with `trainer.strategy.data_parallel_size` or `dist.get_world_size(dist.group.WORLD)`."
        )
    if hook.has_changed_sampler:
        raise ValueError(
            f"{fact} But this hook has used a sampler that is split by replica, so each sample would count once for "
            f"every rank of its replica. {_USE_GROUP}."
        )
    hook.uses_processes = bool(hook.name)
    habits.warn(
        "collective",
        f"{fact} The ranks of a replica have the same samples, so each would count that often. {_USE_GROUP}, or use "
        "`self.all_gather`. But leave it as it is if it sums up a loop of your own, which has given each process other "
        "samples.",
    )
