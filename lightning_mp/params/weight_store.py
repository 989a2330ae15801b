"""The interface between a run and the place where its weights are kept between calls."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, cast

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from lightning_mp._compat.patches import Patches
from lightning_mp.comm.group import Group
from lightning_mp.tensor.context import Context
from lightning_mp.tensor.mode import Mode
from lightning_mp.tensor.records import Record


class OtherReplicas(Protocol):
    """Reaches the other replicas outside a training step, where they may be running any code."""

    def before_collective(self, group: Group, tag: str) -> None: ...

    def wait_for_all(self, tag: str, value: Any = None) -> list[Any]: ...

    def gather_weight(self, gather: Callable[[], Any]) -> Any: ...

    def gather_from_replicas(self, name: str, dtype: torch.dtype | None) -> Tensor | None: ...


class WeightStore(Mode):
    """A mode of `Level.WEIGHTS`, which the run tells about its phases.

    In this base class each replica has its own weights at hand, so there is nothing to do.
    """

    spans_replicas = False  # whether a replica needs the others to use a weight

    # The run and its weights

    def enter_run(self, patches: Patches) -> None:
        """Until `patches` end, the replicas count as in lockstep, except in a step or after `reach_others_by`."""

    def set_weights(self, parameters: Iterable[Any]) -> None:
        """Sets the module's parameters. All replicas must give the same ones, in the same order."""

    def before_training_step(self, parameters: Iterable[Any]) -> None:
        """Works as `set_weights`, and prepares for their gradients."""

    def clear_edits(self) -> None:
        """Forgets the edits so far, which the replicas then do not compare."""

    def with_weights(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Calls `function` with the operands as the replica would hold them without this store."""
        return function(*operands)

    # Training steps, in which each replica uses the weights in its own order

    @property
    def is_in_step(self) -> bool:
        """Whether the step's code is running, as opposed to a hook or the store's own transfers."""
        return False

    def in_step(self, phase: str) -> AbstractContextManager:
        """Collective. Wraps a forward or a backward pass."""
        return nullcontext()

    def outside_step(self, tag: str) -> AbstractContextManager:
        """Collective. Suspends the current training step, if there is one, as for a hook."""
        return nullcontext()

    def leave_step(self, tag: str) -> bool:
        """Collective. Suspends the current training step until `resume_step`. Returns whether there was one."""
        return False

    def resume_step(self) -> None:
        pass

    def wait_for_replicas(self, tag: str) -> None:
        """Collective. Serves the other replicas until all are here. Raises if they have made different edits."""

    def register_gradient_hook(self, hook: Callable[[], None]) -> RemovableHandle | None:
        """Calls `hook` before the store averages a gradient."""
        return None

    def end_backward(self, syncs: bool) -> None:
        """Finishes averaging its gradients. It is collective if the pass `syncs`, that is, outside `no_sync`."""

    # Hooks and evaluation, in which replicas may run different code

    def reach_others_by(self, others: OtherReplicas | None) -> None:
        """Sets the way to the other replicas, while only this replica's ranks are in lockstep."""

    def start_prefetching(self, call: str) -> None:
        """Collective. Until `stop_prefetching`, weights are gathered in the order of that call's last run."""

    def stop_prefetching(self) -> None:
        """Collective. This replica joins the all-gathers of the others until all have come here."""

    def gather_on_request(self, record: Record, local: Tensor, dtype: torch.dtype | None) -> Tensor:
        """Collective. Returns what the replica would hold of the tensor without this store. `local` is its shard."""
        return local.to(dtype)


DEFAULT_STORE = WeightStore()  # It has no state, so all runs share it.


def store_of(context: Context | None) -> WeightStore:
    """Returns the context's mode of `Level.WEIGHTS`, or the default store if it has none."""
    return DEFAULT_STORE if context is None or context.weights_mode is None else cast(WeightStore, context.weights_mode)
