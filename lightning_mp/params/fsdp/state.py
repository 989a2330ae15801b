"""Says whether a call on a divided tensor is common to all replicas, and finds the way to the others' shares."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn, Protocol, cast

import torch
from torch import Tensor, fx

from lightning_mp._compat.dynamo import Backend
from lightning_mp._compat.tensors import storage_id
from lightning_mp.comm.mesh import Mesh
from lightning_mp.params.fsdp import compiled, dispatch, uses
from lightning_mp.params.fsdp.schedule import Kind, Transfer
from lightning_mp.params.fsdp.scheduler import Scheduler
from lightning_mp.params.fsdp.shards import is_fsdp, is_replicas_own, parted
from lightning_mp.params.fsdp.transfers import Route
from lightning_mp.tensor.containers import map_tensors, tensors_in
from lightning_mp.tensor.fingerprints import are_alike, fingerprint
from lightning_mp.tensor.geometry import root_of
from lightning_mp.tensor.mode import Mode, Order
from lightning_mp.tensor.placement import Shard
from lightning_mp.tensor.records import record_of
from lightning_mp.tensor.redistribute import tracked
from lightning_mp.tensor.sharded import (
    Proxy,
    ShardedParameter,
    ShardedTensor,
    full_tensor,
    is_gradient,
    local_tensor,
    ordinary,
)


class OtherReplicas(Protocol):
    """Reaches the other replicas outside a training step, where they may be running any code."""

    def wait_for_all(self, tag: str, value: Any = None) -> list[Any]: ...

    def gather_weight(self, gather: Callable[[], Any]) -> Any: ...

    def gather_from_replicas(self, name: str, dtype: torch.dtype | None) -> Tensor | None: ...


class FSDPState(Mode):
    """The mode of a mesh whose replicas shard the weights among them."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh, self.exchange, self.graph = mesh, Scheduler(mesh), uses.Graph()
        self._between_steps, self._is_prefetching = Scheduler(mesh), False  # it only gathers weights, for the gate
        self.is_run = False  # an engine runs, or a gate is open
        self.gate: OtherReplicas | None = None  # while a call is together in this replica, and the others are anywhere
        self.on_gradient: Callable[[], None] = lambda: None  # the reducer's, for a pass that it has not been told of
        self._is_agreed = False  # the current call
        self._weights: list[tuple[ShardedTensor, Tensor]] = []  # each with its share
        self._numbers: dict[int, int] = {}  # by the share's storage
        self._of_weights: dict[int, int] = {}  # and by the weight
        self._stand_ins: list[Tensor] = []  # held, so that the steps need not make them anew

    def set_weights(self, weights: Sequence[ShardedTensor]) -> None:
        """The module's, before each step. All replicas must give the same, in one order."""
        same = len(weights) == len(self._weights) and all(
            new is old and new.local is local for new, (old, local) in zip(weights, self._weights)
        )
        self._weights = [(weight, weight.local) for weight in weights]
        self._of_weights = {id(weight): number for number, weight in enumerate(weights)}
        self._numbers = {storage_id(weight.local): number for number, weight in enumerate(weights)}
        self.exchange.forget()
        if not same:
            self.exchange.set_weights(weights)
            self._between_steps.set_weights(weights)
            self._is_prefetching = False
            self._stand_ins = []

    def before_training_step(self, weights: Sequence[ShardedTensor]) -> None:
        self.set_weights(weights)
        if not self._stand_ins:
            self._stand_ins = [self.graph.stand_in(weight) for weight in weights if weight.requires_grad]

    # Whose call it is

    @property
    def is_own(self) -> bool:
        """Whether other replicas may be making other calls, or this one on other values."""
        return not self._is_agreed and (self.exchange.is_serving or self.gate is not None or not self.is_run)

    @contextmanager
    def agreed(self) -> Iterator[None]:
        before, self._is_agreed = self._is_agreed, True
        try:
            yield
        finally:
            self._is_agreed = before

    @contextmanager
    def outside_step(self, tag: str) -> Iterator[None]:
        """Collective. Around a hook or an update inside a step."""
        was_serving = self.leave_step(tag)
        try:
            yield
        finally:
            self.exchange.switch(was_serving)

    def leave_step(self, tag: str) -> bool:
        """Collective. Returns whether it was in one."""
        was_serving = self.exchange.is_serving
        if was_serving:
            self.exchange.wait(tag)
            self.exchange.switch(False)
            self.exchange.forget()
        return was_serving

    def all_do(self, what: str, operands: Any, may_go_on: bool = False) -> bool:
        """Wait until all replicas do `what`, and return whether on the same operands. See `Scheduler.wait`."""
        values = fingerprint(map_tensors(lambda t: cast(Proxy, t).local if is_replicas_own(t) else t, operands))
        if self.gate is None:
            return self.exchange.wait(what, values, may_go_on)
        everyones = self.gate.wait_for_all(what, values)[self.mesh.model.rank :: self.mesh.model.size]
        return all(are_alike(everyones[0], each) for each in everyones)

    def before_edit(self, targets: Sequence[Any], operands: Any, how: str) -> None:
        if not (targets := list(filter(is_fsdp, targets))):
            return
        may_differ = self.is_own or (not self._is_agreed and any(map(is_replicas_own, tensors_in(operands))))
        if may_differ and not self.all_do(f"{how} {targets[0].label}", operands):
            self._reject_edit(targets[0].label)
        self.exchange.edits.update(target.label for target in targets)
        self.exchange.forget()

    def is_accumulating(self, tensor: Any) -> bool:
        """Whether it is a gradient that DDP would not have averaged yet."""
        if not self.exchange.accumulating or not is_gradient(tensor):
            return False
        transfer = self.transfer_of(root_of(tensor))
        return transfer is not None and transfer.number in self.exchange.accumulating

    def _reject_edit(self, label: str) -> NoReturn:
        self.mesh.health.fail(
            f"The replicas edited {label} with different values. With shard_weights=True they have only one copy of "
            "it. Average the values over `strategy.data_parallel_group` first. A replica gets a copy of its own from "
            "`copy.deepcopy` or `.clone()` inside a training step."
        )

    # The way to the other shares

    def start_prefetching(self, call: str) -> None:
        """Collective, outside a training step. Until `stop_prefetching`, weights are gathered as they are in one."""
        if self._weights and all(getattr(weight, "local", None) is local for weight, local in self._weights):
            self._is_prefetching = True
            self._between_steps.begin(call)

    def stop_prefetching(self) -> None:
        """Collective. This replica joins the all-gathers of the others until all have come here."""
        if self._is_prefetching:
            self._is_prefetching = False
            with self.mesh.data.steady():
                self._between_steps.wait("the end of a call")
            self._between_steps.forget()

    def before_collective_in_replica(self, *_: object) -> None:
        """Under `layerwise` the ranks of a replica may use different weights between two sharded layers.

        The rank that this one is about to wait for may itself be waiting, by way of another replica, for this rank's
        shard of a weight. So it first serves the other replicas, until none of them needs anything.
        """
        tag = "a sharded layer"
        if self.exchange.is_serving:
            self.exchange.wait(tag, may_go_on=True)
        elif self._is_prefetching and self.gate is not None:
            with self.mesh.data.steady():
                self.gate.gather_weight(partial(self._between_steps.wait, tag, may_go_on=True))

    def transfer_of(self, root: ShardedTensor, dtype: torch.dtype | None = None) -> Transfer | None:
        """For a weight of the module or its gradient, which a replica can ask for during a step."""
        local, kind, number = root.local, Kind.WEIGHT, self._of_weights.get(id(root))
        if number is not None and self._weights[number][1] is local:
            return Transfer(kind, number, dtype)
        if is_gradient(root):
            grads = ((number, each.grad) for number, (_, each) in enumerate(self._weights))
            found = (number for number, grad in grads if grad is not None and storage_id(grad) == storage_id(local))
            number, kind = next(found, None), Kind.GRADIENT
        else:
            number = self._numbers.get(storage_id(local))
            if number is None or storage_id(self._weights[number][1]) != storage_id(local):  # `.data` has been set
                found = (n for n, (_, each) in enumerate(self._weights) if storage_id(each) == storage_id(local))
                number = next(found, None)
        if number is None or (self._weights[number][0].sharding, self._weights[number][1].shape) != (
            root.sharding,
            local.shape,
        ):
            return None
        return Transfer(kind, number, dtype)

    def gathered(self, root: ShardedTensor, dtype: torch.dtype | None, keep: bool = True) -> Tensor:
        """The replica's slice of a tensor that is no view, without gradient, to be read only."""
        if root.context.undecided is not None:  # in `autograd.grad`, which the gate does not see
            with root.context.undecided.in_replica(f"gathering {root.label}"):
                return self.gathered(root, dtype)
        if self.exchange.is_serving and (transfer := self.transfer_of(root, dtype)) is not None:
            return self.exchange.gathered(transfer, keep)
        transfer = self.transfer_of(root, dtype) if self.gate is not None and self._is_prefetching else None
        if self.gate is not None and transfer is not None and transfer.kind == Kind.WEIGHT:
            with self.mesh.data.steady():
                return self.gate.gather_weight(partial(self._between_steps.gathered, transfer, keep))
        if self.gate is not None and (record := record_of(root)) is not None:
            value = self.gate.gather_from_replicas(record.name, dtype)
            if value is not None:
                return value
        return Route(root.local.shape, root.sharding, root.label).start_gathering(local_tensor(root), dtype)()

    def accumulate(self, tensor: ShardedTensor, gradient: Tensor) -> bool:
        """Of the replica's slice. Returns whether it is averaged, as only those of a step are under DDP."""
        transfer = self.transfer_of(tensor) if self.exchange.is_serving else None
        if transfer is None or self._weights[transfer.number][0] is not tensor:
            return False
        self.on_gradient()
        self.exchange.reduce(transfer.number, gradient)
        return True

    # The methods of `Mode`

    def intercepts(self, func: Callable, args: tuple, tensors: list[Tensor]) -> bool:
        return any(map(is_fsdp, tensors))

    def run_call(
        self, func: Callable, args: tuple, kwargs: dict, tensors: list[Tensor], proceed: Callable[[], Any]
    ) -> Any:
        return dispatch.run(func, args, kwargs, tensors, proceed)

    def compile(self, graph: fx.GraphModule, inputs: list[Any], backend: Backend) -> Callable | None:
        return compiled.compile_graph(graph, inputs, backend) if any(map(is_fsdp, inputs)) else None

    def owns(self, tensor: Tensor) -> bool:
        return is_fsdp(tensor)

    def _must_gather(self, tensor: ShardedTensor) -> bool:
        """A plain all-gather will not do if other replicas may not join it, or if the gradient is this replica's."""
        return is_fsdp(tensor) and (self.is_own or tracked(tensor))

    def all_gather(self, tensor: ShardedTensor, tag: str, order: Order) -> Tensor | None:
        if not self._must_gather(tensor):
            return None
        value = full_tensor(uses.in_replica(tensor, keep=False), tag)
        layout = order or tuple(range(value.ndim))
        return torch.empty_permuted(value.shape, layout, dtype=value.dtype, device=value.device).copy_(value)

    def memory_order(self, tensor: ShardedTensor, local_order: Order) -> Order:
        return None if self._must_gather(tensor) else NotImplemented

    def deepcopy(self, tensor: ShardedTensor) -> Tensor | None:
        """A copy that is made inside a step is the replica's own, which may train it. Any other stays FSDP-sharded."""
        if not (self.exchange.is_serving and is_fsdp(tensor)):
            return None
        return ordinary(tensor, uses.in_replica(cast(ShardedTensor, tensor.detach())).clone())

    def before_assigning(self, tensor: ShardedTensor, field: str, value: Tensor | None) -> None:
        if value is not None:
            self.before_edit([tensor], (value,), f"setting .{field} of")
        elif tensor.local.grad is not None and is_fsdp(tensor):
            self.exchange.edits[f"the gradient of {tensor.label}"] += 1

    def autograd_leaf(self, tensor: ShardedTensor, exposed: bool) -> tuple[Tensor, Shard | None] | None:
        if not is_fsdp(tensor):
            return None
        self.graph.may_have_node_hooks |= exposed
        leaf = tensor if type(tensor) is ShardedParameter else self.graph.leaf_of(tensor)
        return self.graph.stand_in(leaf), parted(leaf.sharding)[0]
