"""Watches the collectives that the user's own code runs over all processes, where several ranks share a replica.

They keep their meaning, with a warning. But if the hook has just been given the number of replicas as the world size,
its all-reduce runs over the replicas, provided that this loses nothing. mixing.py rejects the other such cases.
"""

import sys
import threading
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from lightning_mp._compat.autograd import forward_grad_enabled, in_backward_pass
from lightning_mp._compat.distributed import around_collectives, before_functional_all_reduce
from lightning_mp._compat.patches import Patches
from lightning_mp.comm import call_sites

if TYPE_CHECKING:
    from lightning_mp.integrations.trainer.strategy import HybridParallelStrategy

# These give the same result whether or not ranks share their samples.
_MEAN_THE_SAME = ("barrier", "monitored_barrier", "broadcast")
_IGNORE_COPIES = (dist.ReduceOp.MAX, dist.ReduceOp.MIN, dist.ReduceOp.AVG, dist.ReduceOp.BAND, dist.ReduceOp.BOR)
# These functions of torch.distributed fill a list, which they take in this argument.
_LISTS_OF_RESULTS = {"all_gather": "tensor_list", "all_gather_object": "object_list"}
_USE_GROUP = "Pass `group=trainer.strategy.data_parallel_group`"


def watch(patches: Patches, strategy: "HybridParallelStrategy") -> None:
    def before_functional(op: str, group: Any) -> None:
        if op == "sum" and isinstance(group, dist.ProcessGroup) and (caller := _users_call(strategy, group)[0]):
            _check_and_warn(strategy, "allreduce", call_sites.call_site_of(caller))

    around_collectives(patches, partial(_run, strategy))
    # Dynamo makes a functional all-reduce of an ordinary one, which must go on being redirected.
    before_functional_all_reduce(patches, before_functional, strategy._habits)


def _run(
    strategy: "HybridParallelStrategy", run: Callable, name: str, group: dist.ProcessGroup, *args: Any, **kwargs: Any
) -> Any:
    """Runs in place of each collective method of a process group. `run` is that method."""
    ops = [each.reduceOp for each in args if hasattr(each, "reduceOp")]
    if name in _MEAN_THE_SAME or any(op == harmless for op in ops for harmless in _IGNORE_COPIES):
        return run(group, *args, **kwargs)
    caller, results = _users_call(strategy, group)
    if caller is None:
        return run(group, *args, **kwargs)
    habits, call_site = strategy._habits, call_sites.call_site_of(caller)
    if name == "allreduce" and _is_meant_for_replicas(strategy, args[0]):
        habits.hook.over_replicas_at, habits.hook.is_redirected, habits.has_redirected = call_site, True, True
        habits.warn(
            "collective",
            f"{call_site} asks for a sum over all processes. It runs over the replicas, since "
            f"{habits.hook.got_replicas_at} has been given their number as the world size. {_USE_GROUP} to say so.",
        )
        assert strategy._mesh is not None
        return run(strategy._mesh.users_groups["data"], *args, **kwargs)
    if isinstance(results, list) and len(results) == strategy._replica_count:  # `world_size` has sized the list.
        like, missing = results[0], range(len(results), group.size())
        results += [torch.empty_like(like) if isinstance(like, torch.Tensor) else None for _ in missing]
        for reading in habits.hook.replica_readings:
            reading.is_counted = False
    _check_and_warn(strategy, name, call_site)
    return run(group, *args, **kwargs)


def _users_call(strategy: "HybridParallelStrategy", group: dist.ProcessGroup) -> tuple[FrameType | None, Any]:
    """Returns the user's frame that has started a collective over all processes, and the list that it gave a gather.

    The frame is None for any other collective, and if every process is a replica.
    """
    mesh = strategy._mesh
    if mesh is None or group.size() != mesh.world.size or group in mesh.process_groups:
        return None, None
    if strategy._replica_count in (None, group.size()):
        return None, None
    caller, results = sys._getframe(1), None
    while call_sites.package_of(caller) in ("torch", "lightning_mp", "typing_extensions") and caller.f_back is not None:
        if argument := _LISTS_OF_RESULTS.get(caller.f_code.co_name):
            results = caller.f_locals.get(argument)
        caller = caller.f_back
    return caller if call_sites.is_users(caller) else None, results


def _is_meant_for_replicas(strategy: "HybridParallelStrategy", tensors: Any) -> bool:
    """Collective. Returns whether the hook counts replicas on every rank, and each replica's ranks have equal values.

    An all-reduce in an autograd Function is never redirected, since its forward and backward passes would have to
    decide alike.
    """
    is_in_function = in_backward_pass() or not (forward_grad_enabled() or torch.is_inference_mode_enabled())
    if is_in_function or threading.current_thread() is not threading.main_thread() or strategy._habits.is_choosing:
        return False
    habits, tag = strategy._habits, "an all-reduce over all processes"
    agrees = habits.hook.got_replicas_at and habits.hook.counts_replicas and not habits.has_counted_processes
    assert strategy._mesh is not None
    if strategy._mesh.world.any([not agrees], tag)[0]:
        return False
    return strategy._counting.are_copies(tensors if isinstance(tensors, list) else [tensors], tag)


def _check_and_warn(strategy: "HybridParallelStrategy", name: str, call_site: str) -> None:
    """Rejects a collective over all processes that is known to be wrong, and warns once of the others."""
    habits = strategy._habits
    hook, fact = habits.hook, f"{call_site} runs a collective ({name}) over all processes."
    habits.mixing.before_collective(hook, call_site, is_sum="reduce" in name)
    if hook.has_changed_sampler:
        raise ValueError(
            f"{fact} But this hook has used a sampler that is split by replica, so each sample would count once for "
            f"every rank of its replica. {_USE_GROUP}."
        )
    hook.over_processes_at = call_site if hook.name else None
    habits.warn(
        "collective",
        f"{fact} The ranks of a replica have the same samples, so each would count that often. {_USE_GROUP}, or use "
        "`self.all_gather`. But leave it as it is if it sums up a loop of your own, which has given each process other "
        "samples.",
    )
