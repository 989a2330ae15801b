"""Hooks into the user's optimizer. Any optimizer works unchanged. torch's own also get faster, and support ZeRO-1."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn, optim

from lightning_mp._compat.dynamo import break_graph, breaks_the_graph, in_compiled_function, is_recording
from lightning_mp._compat.notices import rank_zero_warn
from lightning_mp._compat.optimizers import first_after_step, list_group, replace_list_group, takes_step_hooks
from lightning_mp._compat.patches import Patches
from lightning_mp.comm.mesh import Mesh
from lightning_mp.params.optimizer import updates
from lightning_mp.params.optimizer.order import parameters_of, wrap_closures
from lightning_mp.params.optimizer.zero1 import Owners, Zero1State, sharded_like
from lightning_mp.params.reshard import reshard
from lightning_mp.params.weight_store import WeightStore, store_of
from lightning_mp.tensor import mirrors
from lightning_mp.tensor.containers import map_tensors
from lightning_mp.tensor.context import find_context
from lightning_mp.tensor.sharded import (
    LazyTensor,
    ShardedParameter,
    ShardedTensor,
    full_tensor,
    sharding_of,
)

# These update each parameter independently of the others.
_INDEPENDENT = (*updates.ELEMENTWISE, optim.SGD, optim.Adafactor, optim.Muon)


def follow_parameter(optimizer: optim.Optimizer, parameter: nn.Parameter) -> None:
    """Reshards a parameter's state to match the parameter."""
    states = getattr(optimizer, "state", {})
    state = (states.own if isinstance(states, Zero1State) else states).get(parameter)
    if not isinstance(state, dict):
        return
    for value in state.values():
        movable = isinstance(value, ShardedTensor) or (type(value) is Tensor and type(optimizer) in _INDEPENDENT)
        if movable and value.shape == parameter.shape and not value.is_sparse:
            reshard(value, sharding_of(parameter))


class ShardedOptimizer:
    """Accompanies the user's optimizer. With `zero1`, one replica updates each parameter and broadcasts it."""

    def __init__(self, optimizer: optim.Optimizer, mesh: Mesh, zero1: bool) -> None:
        self.optimizer, self._mesh = optimizer, mesh
        self.uses_zero1 = zero1 and mesh.data.size > 1 and type(optimizer) in _INDEPENDENT  # whether ZeRO-1 is in use
        if zero1 and mesh.data.size > 1 and not self.uses_zero1:
            rank_zero_warn(
                f"shard_optimizer: every replica keeps all the state of {type(optimizer).__name__}, since its update "
                "of one parameter may depend on others. Only torch.optim's own classes, except LBFGS, are sharded."
            )
        self._owners = Owners(optimizer, mesh.data)
        self._suspended: WeightStore | None = None  # the store whose training step is to resume after this optimizer's
        self._patches = Patches()
        self._for_this_step = ExitStack()  # restores the settings that were changed for one step
        first_after_step(self._patches, optimizer, self._after_step)
        if self._store().spans_replicas and takes_step_hooks(optimizer):
            self._patches.on_undo(optimizer.register_step_pre_hook(self._before_step).remove)
        if self.uses_zero1:
            self._shard_state()
        if type(optimizer) in updates.ELEMENTWISE or self.uses_zero1:
            replace_list_group(self._patches, optimizer, self._list_group)
            restoring = optimizer.register_state_dict_pre_hook(lambda _: self._for_this_step.close())
            self._patches.on_undo(restoring.remove)  # A checkpoint may follow a step that has failed.
        if type(optimizer) in _INDEPENDENT and (mesh.model.size > 1 or self._store().spans_replicas):
            self._patches.wrap(optimizer, "zero_grad", lambda original: partial(self._zero_grad, original))

    def _shard_state(self) -> None:
        self.optimizer.state = self._state = Zero1State(self.optimizer, self._mesh, self._owners.is_mine)  # type: ignore[assignment]

    def release(self) -> None:
        """Collective. Gives every replica all the state, in host memory, and removes the hooks."""
        if self.uses_zero1:
            states, cpu = self._state.full_state().items(), torch.device("cpu")
            full = {p: {key: sharded_like(value, p, cpu) for key, value in state.items()} for p, state in states}
            self.optimizer.state = defaultdict(dict, full)
        self._for_this_step.close()
        self._patches.undo()
        self.uses_zero1 = False

    def leave_device(self) -> None:
        """Collective. Moves this replica's ZeRO-1 state to the host. A Trainer moves only the views that it sees."""
        if self.uses_zero1:
            self._state.take_edits()
            for state in self._state.own.values():
                state.update(map_tensors(lambda t: t.cpu(), state))

    def _list_group(self, group: dict, *lists: Any, **named: Any) -> Any:
        """Replaces the first part of a step, in which torch lists a group's parameters, gradients and state."""
        if is_recording():  # Dynamo would call this once, and then use its lists in every step.
            break_graph("Listing the local shards that an optimizer updates")
        if in_compiled_function() and group.get("foreach", False) is not False and not updates.counts_on_device(group):
            # A compiled foreach update needs the step counters on the device. Dynamo would move them as it lists the
            # group, which this method replaces. So the step is compiled tensor by tensor.
            self._for_this_step.callback(group.update, foreach=group["foreach"])
            group["foreach"] = False
        context = find_context(self._mesh.model)
        if context is not None and context.undecided is not None:  # Other ranks may still want to read the shards.
            spans_replicas = self.uses_zero1 or store_of(context).spans_replicas
            (self._mesh.world if spans_replicas else self._mesh.model).barrier("an optimizer's step")
        if self.uses_zero1:
            if self.optimizer.state is not self._state.own:
                self._state.take_edits()
                self.optimizer.state = self._state.own  # type: ignore[assignment]
            group = {**group, "params": list(filter(self._owners.is_mine, group["params"]))}
        if type(self.optimizer) not in updates.ELEMENTWISE or group.get("differentiable"):
            return list_group(self.optimizer, group, *lists, **named)
        result = updates.list_shards(self.optimizer, group, lists, named)
        updates.prepare(self.optimizer, group, lists)
        return result

    def _zero_grad(self, zero_grad: Callable, set_to_none: bool = True) -> None:
        """Clears the gradients directly. torch would first read each `.grad`, which builds a sharded tensor."""
        context = find_context(self._mesh.model)
        if set_to_none and context is not None and context.in_lockstep:
            for parameter in parameters_of(self.optimizer):
                if type(parameter) is ShardedParameter and parameter.local.grad is not None:
                    parameter.grad = None
        zero_grad(set_to_none)

    def _store(self) -> WeightStore:
        return store_of(find_context(self._mesh.model))

    @breaks_the_graph
    def _before_step(self, _: Any, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
        """Suspends the training step in manual optimization: the update runs in lockstep, but not its closure."""
        store = self._store()
        self._suspended = None
        if not store.leave_step("an optimizer's step"):
            return None
        self._suspended = store

        def in_step(closure: Callable) -> Any:
            store.resume_step()
            result = closure()
            store.leave_step("the end of an optimizer's closure")
            self._suspended = store  # The closure may have stepped this optimizer too.
            return result

        return wrap_closures(in_step, args, kwargs)

    @breaks_the_graph
    def _after_step(self, *_: Any) -> None:
        self._for_this_step.close()
        if self.uses_zero1:
            self.optimizer.state = self._state  # type: ignore[assignment]
            self._owners.broadcast_updates()
            self._state.after_update()
        mirrors.settle(find_context(self._mesh.model))
        if self._suspended is not None:
            self._suspended.resume_step()
            self._suspended = None

    def state_dict(self) -> dict[str, Any]:
        """Collective. Returns the state dict under ZeRO-1, with tensors that are sharded over all ranks."""
        self.optimizer.state = self._state.full_state()  # type: ignore[assignment]
        try:
            return self.optimizer.state_dict()
        finally:
            self.optimizer.state = self._state  # type: ignore[assignment]

    def load_state_dict(self, saved: dict[str, Any], move_to_device: Callable[[optim.Optimizer], None]) -> None:
        indices = [index for group in saved.get("param_groups", ()) for index in group["params"]]
        parameters = parameters_of(self.optimizer)
        if len(indices) == len(parameters) and isinstance(saved.get("state"), dict):
            of = dict(zip(indices, parameters))
            states = {
                index: map_tensors(partial(sharded_like, parameter=of.get(index)), state)
                for index, state in saved["state"].items()
                if not self.uses_zero1 or index not in of or self._owners.is_mine(of[index])
            }
            saved = {**saved, "state": states}
        self.optimizer.load_state_dict(map_tensors(lambda t: full_tensor(t) if isinstance(t, LazyTensor) else t, saved))
        move_to_device(self.optimizer)
        if self.uses_zero1:
            self._shard_state()


class ShardedOptimizers:
    """The optimizers of one module. They outlive a run if it stays sharded, since a later checkpoint needs them."""

    def __init__(self) -> None:
        self._all: list[ShardedOptimizer] = []

    @property
    def any_uses_zero1(self) -> bool:
        return any(each.uses_zero1 for each in self._all)

    def find(self, optimizer: optim.Optimizer) -> ShardedOptimizer | None:
        return next((each for each in self._all if each.optimizer is optimizer), None)

    def find_or_add(self, optimizer: optim.Optimizer, mesh: Mesh, zero1: bool) -> ShardedOptimizer:
        """Returns the optimizer's `ShardedOptimizer`, which is created if there is none."""
        found = self.find(optimizer)
        if found is None:
            self._all.append(found := ShardedOptimizer(optimizer, mesh, zero1))
        return found

    def leave_device(self) -> None:
        for each in self._all:
            each.leave_device()

    def release(self) -> None:
        while self._all:
            self._all.pop(0).release()
