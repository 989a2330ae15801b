"""Optimizers on sharded parameters. Any optimizer works as it is; torch's own are made faster and can be divided."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn, optim

from lightning_mp._compat.dynamo import breaks_the_graph, is_recording, refuse_to_record
from lightning_mp._compat.notices import rank_zero_warn
from lightning_mp._compat.optimizers import first_after_step, list_group, replace_list_group, takes_step_hooks
from lightning_mp._compat.patches import Patches
from lightning_mp.comm.mesh import Mesh
from lightning_mp.params.fsdp.shards import fsdp_of
from lightning_mp.params.optimizer import updates
from lightning_mp.params.optimizer.order import parameters_of
from lightning_mp.params.optimizer.zero1 import Zero1State, placed
from lightning_mp.params.reshard import reshard
from lightning_mp.tensor import mirrors
from lightning_mp.tensor.containers import map_tensors
from lightning_mp.tensor.context import find_context
from lightning_mp.tensor.sharded import (
    LazyTensor,
    ShardedParameter,
    ShardedTensor,
    full_tensor,
    local_tensor,
    sharding_of,
)

_INDEPENDENT = (*updates.ELEMENTWISE, optim.SGD, optim.Adafactor, optim.Muon)


def follow_parameter(optimizer: optim.Optimizer, parameter: nn.Parameter) -> None:
    """Cut a parameter's state as the parameter is cut."""
    states = getattr(optimizer, "state", {})
    state = (states.own if isinstance(states, Zero1State) else states).get(parameter)
    if not isinstance(state, dict):
        return
    for value in state.values():
        movable = isinstance(value, ShardedTensor) or (type(value) is Tensor and type(optimizer) in _INDEPENDENT)
        if movable and value.shape == parameter.shape and not value.is_sparse:
            reshard(value, sharding_of(parameter))


class ShardedOptimizer:
    """Stands beside the user's optimizer. With `divide`, one replica updates each parameter and sends it on."""

    def __init__(self, optimizer: optim.Optimizer, mesh: Mesh, divide: bool) -> None:
        self.optimizer, self._mesh = optimizer, mesh
        self.divided = divide and mesh.data.size > 1 and type(optimizer) in _INDEPENDENT
        if divide and mesh.data.size > 1 and not self.divided:
            rank_zero_warn(
                f"shard_optimizer: every replica keeps all the state of {type(optimizer).__name__}, since its update "
                "of one parameter may depend on others. Only torch.optim's own classes, LBFGS aside, are divided."
            )
        self._owners: dict[Tensor, int] = {}
        self._loads = [0] * mesh.data.size
        self._patches = Patches()
        first_after_step(self._patches, optimizer, self._after_step)
        self._was_in_step = False
        if self._fsdp() is not None and takes_step_hooks(optimizer):
            self._patches.on_undo(optimizer.register_step_pre_hook(self._before_step).remove)
        if self.divided:
            optimizer.state = self._state = Zero1State(optimizer, mesh, self._is_mine)  # type: ignore[assignment]
        if type(optimizer) in updates.ELEMENTWISE or self.divided:
            replace_list_group(self._patches, optimizer, self._list_group)
        if type(optimizer) in _INDEPENDENT and (mesh.model.size > 1 or self._fsdp() is not None):
            self._patches.wrap(optimizer, "zero_grad", lambda torchs: partial(self._zero_grad, torchs))

    def release(self) -> None:
        """Give every replica all the state, in the host's memory, and leave the optimizer alone from now on."""
        if self.divided:
            states, cpu = self._state.everything().items(), torch.device("cpu")
            whole_state = {p: {key: placed(value, p, cpu) for key, value in state.items()} for p, state in states}
            self.optimizer.state = defaultdict(dict, whole_state)
        self._patches.undo()
        self.divided = False

    def leave_device(self) -> None:
        """Collective. A Trainer moves the state that it is shown, which is not the state that a replica keeps."""
        if self.divided:
            self._state.take_edits()
            for state in self._state.own.values():
                state.update(map_tensors(lambda t: t.cpu(), state))

    def _is_mine(self, parameter: Tensor) -> bool:
        """Whether this replica owns the parameter's state. New parameters go to the replicas with the least."""
        if self.divided and parameter not in self._owners:
            new = [p for p in parameters_of(self.optimizer) if p not in self._owners]
            for each in sorted(new, key=lambda p: (not p.requires_grad, -p.numel())):
                self._owners[each] = owner = self._loads.index(min(self._loads))
                self._loads[owner] += each.numel()
        return not self.divided or self._owners[parameter] == self._mesh.data.rank

    def _list_group(self, group: dict, *lists: Any, **named: Any) -> Any:
        if is_recording():  # Dynamo would call it once, and then use its lists in every step
            refuse_to_record("Listing the slices that an optimizer updates")
        context = find_context(self._mesh.model)
        if context is not None and context.undecided is not None:  # the slices are about to change, without its knowing
            is_divided = self.divided or fsdp_of(context) is not None
            (self._mesh.world if is_divided else self._mesh.model).barrier("an optimizer's step")
        if self.divided:
            if self.optimizer.state is not self._state.own:
                self._state.take_edits()
                self.optimizer.state = self._state.own  # type: ignore[assignment]
            group = {**group, "params": list(filter(self._is_mine, group["params"]))}
        if type(self.optimizer) not in updates.ELEMENTWISE or group.get("differentiable"):
            return list_group(self.optimizer, group, *lists, **named)
        result = updates.list_slices(self.optimizer, group, lists, named)
        updates.prepare(self.optimizer, group, lists)
        return result

    def _zero_grad(self, zero_grad: Callable, set_to_none: bool = True) -> None:
        """torch would ask for each gradient first, and so have a sharded tensor made of it."""
        context = find_context(self._mesh.model)
        if set_to_none and context is not None and context.in_lockstep:
            for parameter in parameters_of(self.optimizer):
                if type(parameter) is ShardedParameter and parameter.local.grad is not None:
                    parameter.grad = None
        zero_grad(set_to_none)

    def _fsdp(self) -> Any:
        return fsdp_of(find_context(self._mesh.model))

    @breaks_the_graph
    def _before_step(self, _: Any, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
        """In manual optimization an update lies inside a step. Unlike its closure, it is common to all replicas."""
        division = self._fsdp()
        self._was_in_step = division is not None and division.leave_step("an optimizer's step")
        if not self._was_in_step:
            return None

        def in_step(closure: Callable) -> Any:
            division.exchange.switch(True)
            result = closure()
            division.leave_step("the end of an optimizer's closure")
            self._was_in_step = True
            return result

        def wrapped(value: Any) -> Any:
            return partial(in_step, value) if callable(value) else value

        return (args[0], *map(wrapped, args[1:])), {key: wrapped(value) for key, value in kwargs.items()}

    @breaks_the_graph
    def _after_step(self, *_: Any) -> None:
        if self.divided:
            self.optimizer.state = self._state  # type: ignore[assignment]
            self._send_updates()
            self._state.after_update()
        mirrors.settle(find_context(self._mesh.model))
        if self._was_in_step:
            self._fsdp().exchange.switch(True)

    def _send_updates(self) -> None:
        for parameter in parameters_of(self.optimizer):
            self._is_mine(parameter)
            if local_tensor(parameter).grad is not None or getattr(parameter, "sparse_grad", None) is not None:
                self._mesh.data.broadcast(local_tensor(parameter), self._owners[parameter], "sending updated weights")

    def state_dict(self) -> dict[str, Any]:
        """With every replica's state, each tensor as one that is sharded over all ranks. No values travel."""
        self.optimizer.state = self._state.everything()  # type: ignore[assignment]
        try:
            return self.optimizer.state_dict()
        finally:
            self.optimizer.state = self._state  # type: ignore[assignment]

    def load_state_dict(self, saved: dict[str, Any], move_to_device: Callable[[optim.Optimizer], None]) -> None:
        indices = [index for group in saved.get("param_groups", ()) for index in group["params"]]
        parameters = parameters_of(self.optimizer)
        if len(indices) == len(parameters) and isinstance(saved.get("state"), dict):
            of = dict(zip(indices, parameters))
            mine = {
                index: state for index, state in saved["state"].items() if index not in of or self._is_mine(of[index])
            }
            states = {i: map_tensors(partial(placed, parameter=of.get(i)), state) for i, state in mine.items()}
            saved = {**saved, "state": states}
        self.optimizer.load_state_dict(map_tensors(lambda t: full_tensor(t) if isinstance(t, LazyTensor) else t, saved))
        move_to_device(self.optimizer)
        if self.divided:
            self.optimizer.state = self._state = Zero1State(self.optimizer, self._mesh, self._is_mine)  # type: ignore[assignment]


class ShardedOptimizers:
    """Those of one module. While it stays sharded they outlive a run, since a later checkpoint holds their state."""

    def __init__(self) -> None:
        self._all: list[ShardedOptimizer] = []

    @property
    def any_is_divided(self) -> bool:
        return any(each.divided for each in self._all)

    def find(self, optimizer: optim.Optimizer) -> ShardedOptimizer | None:
        return next((each for each in self._all if each.optimizer is optimizer), None)

    def beside(self, optimizer: optim.Optimizer, mesh: Mesh, divide: bool) -> ShardedOptimizer:
        found = self.find(optimizer)
        if found is None:
            self._all.append(found := ShardedOptimizer(optimizer, mesh, divide))
        return found

    def leave_device(self) -> None:
        for each in self._all:
            each.leave_device()

    def release(self) -> None:
        while self._all:
            self._all.pop(0).release()
