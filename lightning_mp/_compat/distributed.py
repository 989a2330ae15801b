"""The private parts of torch.distributed, and its names that differ between releases."""

import sys
from collections.abc import Callable
from functools import partial
from hashlib import sha256
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives

from lightning_mp._compat.dynamo import breaks_the_graph
from lightning_mp._compat.patches import Interceptor, Patches

# The methods of a process group that every function of torch.distributed ends in, under the names of all releases.
_METHODS = """
    barrier monitored_barrier broadcast allreduce allreduce_coalesced reduce gather scatter allgather _allgather_base
    allgather_coalesced all_gather_single reduce_scatter _reduce_scatter_base reduce_scatter_single alltoall
    alltoall_base all_to_all_single
""".split()  # noqa: SIM905
_COLLECTIVES = {name: Interceptor(dist.ProcessGroup, name) for name in _METHODS if hasattr(dist.ProcessGroup, name)}


def all_gather_single(*args: Any, **kwargs: Any) -> Any:
    """Calls `all_gather_into_tensor`, or its new name from torch 2.13 on, where the old name warns."""
    collective = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return collective(*args, **kwargs)


def reduce_scatter_single(*args: Any, **kwargs: Any) -> Any:
    """Calls `reduce_scatter_tensor`, or its new name from torch 2.13 on, where the old name warns."""
    collective = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    return collective(*args, **kwargs)


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def abort_and_forget(process_group: dist.ProcessGroup) -> None:
    dist.distributed_c10d._abort_process_group(process_group)


def naming_new_groups(name: str) -> Patches:
    """Returns a patch under which new process groups are named after `name`. The name prefixes their store keys.

    torch would name a group that only its members create after the number of groups that the rank has. That number may
    differ between the members, and it repeats once groups have been aborted.
    """
    # torch copies the name for each collective. C++ keeps up to 15 characters off the heap, and with a longer name
    # a CPU rank's resident memory grows from step to step.
    short, patches = sha256(name.encode()).hexdigest()[:15], Patches()
    patches.set(dist.distributed_c10d, "_process_group_name", lambda *_, **__: short)
    return patches


def around_collectives(patches: Patches, listener: Callable) -> None:
    """Runs each collective of a process group as `listener(method, name, process_group, *args, **kwargs)`.

    The methods are patched rather than torch.distributed's functions, which a script may have imported by name.
    """

    def wrap(name: str, method: Callable) -> Callable:
        return partial(listener, method, name.strip("_"))

    for name, interceptor in _COLLECTIVES.items():
        interceptor.listen(patches, partial(wrap, name))


def before_functional_all_reduce(patches: Patches, function: Callable[[str, Any], None], flags: Any) -> None:
    """Calls `function(op, group)` before each functional all-reduce.

    Compiled code skips the call unless `flags.has_redirected` is set. The graph then breaks there, so that a compiled
    `dist.all_reduce` reaches its process group's method.
    """

    @breaks_the_graph
    def call(op: str, group: Any) -> None:
        function(op, group)

    def wrap(all_reduce: Callable) -> Callable:
        def wrapped(self: Any, reduceOp: str, group: Any, tag: str = "") -> Any:
            if flags.has_redirected or not torch.compiler.is_compiling():
                call(reduceOp, group)
            return all_reduce(self, reduceOp, group, tag)

        return wrapped

    patches.replace(_functional_collectives, "all_reduce", wrap)


def around_world_size(patches: Patches, wrapper: Callable) -> None:
    """Makes `get_world_size(group)` return `wrapper(size, group, callers_frame)`, however it was imported."""

    def wrap(get_size: Callable) -> Callable:
        def wrapped(group: Any) -> int:
            caller = sys._getframe(2)  # beyond the frame that `Patches.wrap` adds
            if caller.f_code.co_name != "get_world_size" or caller.f_back is None:
                return get_size(group)
            return wrapper(get_size(group), group, caller.f_back)

        return wrapped

    patches.wrap(dist.distributed_c10d, "_get_group_size", wrap)


def before_new_groups(patches: Patches, function: Callable[[], None]) -> None:
    """Calls `function` before torch creates a process group that needs all ranks to take part."""

    def wrap(make: Callable) -> Callable:
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if not kwargs.get("use_local_synchronization"):
                function()
            return make(*args, **kwargs)

        return wrapped

    patches.wrap(dist.distributed_c10d, "_new_group_with_tag", wrap)
