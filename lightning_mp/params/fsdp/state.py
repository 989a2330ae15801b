"""The FSDP mode. It knows whether all replicas are making the same call, and how to reach the other replicas' shards.

The replicas are in one of three situations:

- In a training step each makes its own calls, and the scheduler orders their transfers.
- In a hook or in evaluation they may be running any code, and `others` passes requests on to them.
- Anywhere else in a run, as in an optimizer's step, they are in lockstep, and a plain all-gather will do.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, fx
from torch.utils.hooks import RemovableHandle

from lightning_mp._compat.dynamo import Backend
from lightning_mp._compat.patches import Patches
from lightning_mp.comm.group import Group
from lightning_mp.comm.mesh import Mesh
from lightning_mp.params.fsdp import compiled, dispatch, uses
from lightning_mp.params.fsdp.schedule import Kind
from lightning_mp.params.fsdp.scheduler import Scheduler
from lightning_mp.params.fsdp.transfers import Route
from lightning_mp.params.fsdp.weights import Weights
from lightning_mp.params.placement import is_data_sharded, is_tensor_parallel_only, split_by_axis
from lightning_mp.params.weight_store import OtherReplicas, WeightStore
from lightning_mp.tensor.containers import map_tensors, tensors_in
from lightning_mp.tensor.context import context_of
from lightning_mp.tensor.fingerprints import are_alike, fingerprint
from lightning_mp.tensor.geometry import root_of
from lightning_mp.tensor.mode import Order
from lightning_mp.tensor.placement import Shard
from lightning_mp.tensor.records import Record, record_of
from lightning_mp.tensor.redistribute import tracked
from lightning_mp.tensor.sharded import (
    Proxy,
    ShardedTensor,
    full_tensor,
    is_gradient,
    local_tensor,
    ordinary,
)


class FSDPState(WeightStore):
    """The mode of a mesh whose replicas shard the weights among them."""

    spans_replicas = True

    def __init__(self, mesh: Mesh) -> None:
        self.mesh, self.weights, self.leaves = mesh, Weights([], mesh.data), uses.Leaves()
        self.scheduler = Scheduler(mesh, self.weights)  # for training steps
        self._prefetcher = Scheduler(mesh, self.weights)  # for hooks and evaluation, where it only gathers weights
        self._is_prefetching = False
        self._is_running = False  # whether a run, or a hook before or after it, is going on
        self.others: OtherReplicas | None = None  # set while only this replica's ranks are in lockstep
        self._is_in_lockstep = False  # whether all replicas are known to make the current call

    # The methods of `WeightStore`

    def enter_run(self, patches: Patches) -> None:
        patches.set(self, "_is_running", True)

    def set_weights(self, parameters: Iterable[Any]) -> None:
        weights = list(filter(is_data_sharded, parameters))
        self.scheduler.clear_cache()
        if not self.weights.are(weights):
            self.weights, self._is_prefetching = Weights(weights, self.mesh.data), False
            self.scheduler.set_weights(self.weights)
            self._prefetcher.set_weights(self.weights)
            self.leaves.held = []

    def before_training_step(self, parameters: Iterable[Any]) -> None:
        self.set_weights(parameters)
        if not self.leaves.held:
            self.leaves.held = [self.leaves.placeholder(each) for each in self.weights.tensors if each.requires_grad]

    def clear_edits(self) -> None:
        self.scheduler.edits.clear()

    def with_weights(self, function: Callable[..., Any], *operands: Any) -> Any:
        with uses.Gathering() as gathering:
            return function(*(gathering.use(each) if isinstance(each, ShardedTensor) else each for each in operands))

    @property
    def is_in_step(self) -> bool:
        return self.scheduler.is_in_step and not self.scheduler.is_busy

    def in_step(self, phase: str) -> AbstractContextManager:
        return nullcontext() if self.scheduler.is_in_step else self.scheduler.in_step(phase)

    @contextmanager
    def outside_step(self, tag: str) -> Iterator[None]:
        was_in_step = self.leave_step(tag)
        try:
            yield
        finally:
            self.scheduler.is_in_step = was_in_step

    def leave_step(self, tag: str) -> bool:
        was_in_step = self.scheduler.is_in_step
        if was_in_step:
            self.scheduler.wait(tag)
            self.scheduler.is_in_step = False
            self.scheduler.clear_cache()
        return was_in_step

    def resume_step(self) -> None:
        self.scheduler.is_in_step = True

    def wait_for_replicas(self, tag: str) -> None:
        self.scheduler.wait(tag)

    def register_gradient_hook(self, hook: Callable[[], None]) -> RemovableHandle:
        return self.scheduler.register_gradient_hook(hook)

    def end_backward(self, syncs: bool) -> None:
        if syncs:
            self.scheduler.finish_accumulating()
        else:
            self.scheduler.finish_reductions()

    def reach_others_by(self, others: OtherReplicas | None) -> None:
        self.others = others

    def gather_on_request(self, record: Record, local: Tensor, dtype: torch.dtype | None) -> Tensor:
        with self.mesh.data.steady():
            return Route(local.shape, record.sharding, record.label).start_gathering(local, dtype)()

    # Whether the replicas make the same call

    @property
    def may_diverge(self) -> bool:
        """Whether other replicas may be making other calls, or the same call on other values."""
        return not self._is_in_lockstep and (
            self.scheduler.is_in_step or self.others is not None or not self._is_running
        )

    @contextmanager
    def in_lockstep(self) -> Iterator[None]:
        """Runs a call that all replicas are known to make on the same values."""
        before, self._is_in_lockstep = self._is_in_lockstep, True
        try:
            yield
        finally:
            self._is_in_lockstep = before

    def all_replicas_call(self, tag: str, operands: Any, may_go_on: bool = False) -> bool:
        """Waits until all replicas make the call, and returns whether their operands agree. See `Scheduler.wait`."""
        values = fingerprint(map_tensors(lambda t: cast(Proxy, t).local if is_tensor_parallel_only(t) else t, operands))
        if self.others is None:
            return self.scheduler.wait(tag, values, may_go_on)
        by_replica = self.others.wait_for_all(tag, values)[self.mesh.model.rank :: self.mesh.model.size]
        return all(are_alike(by_replica[0], each) for each in by_replica)

    def before_edit(self, targets: Sequence[Any], operands: Any, how: str) -> None:
        """Raises unless all replicas make this in-place edit of FSDP-sharded `targets` with the same operands."""
        may_differ = self.may_diverge or (
            not self._is_in_lockstep and any(map(is_tensor_parallel_only, tensors_in(operands)))
        )
        if may_differ and not self.all_replicas_call(f"{how} {targets[0].label}", operands):
            self.mesh.health.fail(
                f"The replicas edited {targets[0].label} with different values. With shard_weights=True they have only "
                "one copy of it. Average the values over `strategy.data_parallel_group` first. A replica gets a copy "
                "of its own from `copy.deepcopy` or `.clone()` inside a training step."
            )
        self.scheduler.edits.update(target.label for target in targets)
        self.scheduler.clear_cache()

    def is_accumulating(self, tensor: Any) -> bool:
        """Returns whether the tensor is a gradient that DDP would not have averaged yet."""
        if not self.scheduler.accumulating or not is_gradient(tensor):
            return False
        transfer = self.weights.transfer_of(root_of(tensor))
        return transfer is not None and transfer.weight in self.scheduler.accumulating

    # Reaching the other replicas' shards

    def start_prefetching(self, call: str) -> None:
        if self.weights.tensors and self.weights.are(self.weights.tensors):
            self._is_prefetching = True
            self._prefetcher.begin(call)

    def stop_prefetching(self) -> None:
        if self._is_prefetching:
            self._is_prefetching = False
            with self.mesh.data.steady():
                self._prefetcher.wait("the end of a call")
            self._prefetcher.clear_cache()

    def before_collective(self, group: Group, tag: str) -> None:
        if group is self.mesh.model:
            if self._is_running and context_of(group).splits_samples:
                self._before_collective_in_replica()
            return
        if self.others is not None:
            self.others.before_collective(group, tag)
        if self.is_in_step:
            self.scheduler.wait(tag)

    def _before_collective_in_replica(self) -> None:
        """Prevents a deadlock under `layerwise`, where a replica's ranks may use different weights between two layers.

        The rank that this one is about to wait for may itself be waiting, by way of another replica, for this rank's
        shard of a weight. So this rank first joins the other replicas' transfers, until none of them needs any.
        """
        tag = "a sharded layer"
        if self.scheduler.is_in_step:
            self.scheduler.wait(tag, may_go_on=True)
        elif self._is_prefetching and self.others is not None:
            with self.mesh.data.steady():
                self.others.gather_weight(partial(self._prefetcher.wait, tag, may_go_on=True))

    def gather(self, tensor: ShardedTensor, dtype: torch.dtype | None, cache: bool = True) -> Tensor:
        """All-gathers a tensor that is not a view. The result has no gradient, and must not be edited."""
        if tensor.context.undecided is not None:  # This happens in `autograd.grad`, which no mode intercepts.
            with tensor.context.undecided.in_replica(f"gathering {tensor.label}"):
                return self.gather(tensor, dtype)
        if self.scheduler.is_in_step and (transfer := self.weights.transfer_of(tensor, dtype)) is not None:
            return self.scheduler.gather(transfer, cache)
        if self.others is not None:
            transfer = self.weights.transfer_of(tensor, dtype) if self._is_prefetching else None
            if transfer is not None and transfer.kind == Kind.WEIGHT:
                with self.mesh.data.steady():
                    return self.others.gather_weight(partial(self._prefetcher.gather, transfer, cache))
            record = record_of(tensor)
            if record is not None and (value := self.others.gather_from_replicas(record.name, dtype)) is not None:
                return value
        return Route(tensor.local.shape, tensor.sharding, tensor.label).start_gathering(local_tensor(tensor), dtype)()

    def reduce(self, tensor: ShardedTensor, gradient: Tensor) -> bool:
        """Averages a gathered weight's gradient into its `.grad`. Returns False where DDP would not average it."""
        transfer = self.weights.transfer_of(tensor) if self.scheduler.is_in_step else None
        if transfer is None or self.weights.tensors[transfer.weight] is not tensor:
            return False
        self.scheduler.reduce(transfer.weight, gradient)
        return True

    # The methods of `Mode`

    def intercepts(self, func: Callable, args: tuple, tensors: list[Tensor]) -> bool:
        return any(map(is_data_sharded, tensors))

    def run_call(
        self, func: Callable, args: tuple, kwargs: dict, tensors: list[Tensor], proceed: Callable[[], Any]
    ) -> Any:
        return dispatch.run(func, args, kwargs, tensors, proceed)

    def compile(self, graph: fx.GraphModule, inputs: list[Any], backend: Backend) -> Callable | None:
        return compiled.compile_graph(graph, inputs, backend) if any(map(is_data_sharded, inputs)) else None

    def owns(self, tensor: Tensor) -> bool:
        return is_data_sharded(tensor)

    def _must_gather(self, tensor: ShardedTensor) -> bool:
        """A plain all-gather will not do if other replicas may not join it, or if the gradient is this replica's."""
        return is_data_sharded(tensor) and (self.may_diverge or tracked(tensor))

    def all_gather(self, tensor: ShardedTensor, tag: str, order: Order) -> Tensor | None:
        if not self._must_gather(tensor):
            return None
        value = full_tensor(uses.gather(tensor, cache=False), tag)
        layout = order or tuple(range(value.ndim))
        return torch.empty_permuted(value.shape, layout, dtype=value.dtype, device=value.device).copy_(value)

    def memory_order(self, tensor: ShardedTensor, local_order: Order) -> Order:
        return None if self._must_gather(tensor) else NotImplemented

    def deepcopy(self, tensor: ShardedTensor) -> Tensor | None:
        """A copy that is made inside a step is the replica's own, which may train it. Any other stays FSDP-sharded."""
        if not (self.scheduler.is_in_step and is_data_sharded(tensor)):
            return None
        return ordinary(tensor, uses.gather(cast(ShardedTensor, tensor.detach())).clone())

    def before_assigning(self, tensor: ShardedTensor, field: str, value: Tensor | None) -> None:
        if not is_data_sharded(tensor):
            return
        if value is not None:
            self.before_edit([tensor], (value,), f"setting .{field} of")
        elif tensor.local.grad is not None:
            self.scheduler.edits[f"the gradient of {tensor.label}"] += 1

    def autograd_leaf(self, tensor: ShardedTensor, exposed: bool) -> tuple[Tensor, Shard | None] | None:
        if not is_data_sharded(tensor):
            return None
        self.leaves.may_have_node_hooks |= exposed
        leaf = self.leaves.leaf_of(tensor)
        return self.leaves.placeholder(leaf), split_by_axis(leaf.sharding)[0]
