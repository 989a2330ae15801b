"""Optimizers on sharded parameters. Any optimizer works as it is; torch's own are made faster and can be divided."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn, optim

from lightning_mp.comm.grid import Grid
from lightning_mp.layers.recut import in_cut, recut
from lightning_mp.strategy import updates
from lightning_mp.tensor.collectives import Sharding
from lightning_mp.tensor.cut import Cut
from lightning_mp.tensor.sharded import (
    Proxy,
    ShardedTensor,
    Stored,
    local_tensor,
    map_tensors,
    sharding_of,
    whole,
    wrap,
)

_INDEPENDENT = (*updates.ELEMENTWISE, optim.SGD, optim.Adafactor, optim.Muon)


def _parameters(optimizer: optim.Optimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def follow_parameter(optimizer: optim.Optimizer, parameter: nn.Parameter) -> None:
    """Cut a parameter's state as the parameter is cut."""
    state = getattr(optimizer, "state", {}).get(parameter)
    for value in state.values() if isinstance(state, dict) else ():
        movable = isinstance(value, ShardedTensor) or (type(value) is Tensor and type(optimizer) in _INDEPENDENT)
        if movable and value.shape == parameter.shape:
            recut(value, sharding_of(parameter))


class ShardedOptimizer:
    """Stands beside the user's optimizer. With `divide`, one replica updates each parameter and sends it on."""

    def __init__(self, optimizer: optim.Optimizer, grid: Grid, divide: bool) -> None:
        self.optimizer, self._grid = optimizer, grid
        self.divided = divide and grid.data.size > 1 and type(optimizer) in _INDEPENDENT
        if divide and grid.data.size > 1 and not self.divided:
            rank_zero_warn(
                f"shard_optimizer: every replica keeps all the state of {type(optimizer).__name__}, since its update "
                "of one parameter may depend on others. Only torch.optim's own classes, LBFGS aside, are divided."
            )
        self._owners: dict[Tensor, int] = {}
        self._loads = [0] * grid.data.size
        self._hook = optimizer.register_step_post_hook(self._send_updates) if self.divided else None
        if self._hook is not None:
            optimizer._optimizer_step_post_hooks.move_to_end(self._hook.id, last=False)  # type: ignore[attr-defined]
            for parameter in [p for p in optimizer.state if not self._is_mine(p)]:
                del optimizer.state[parameter]
        if type(optimizer) in updates.ELEMENTWISE or self.divided:
            optimizer._init_group = self._init_group  # type: ignore[attr-defined]

    def release(self) -> None:
        """Give every replica all the state, and leave the optimizer alone from now on."""
        if self.divided:
            parameters = list(_parameters(self.optimizer))
            for index, state in self.state_dict()["state"].items():
                parameter = parameters[index]
                self.optimizer.state[parameter] = {key: _placed(v, parameter) for key, v in state.items()}
        if self._hook is not None:
            self._hook.remove()
        vars(self.optimizer).pop("_init_group", None)
        self.divided = False

    def _is_mine(self, parameter: Tensor) -> bool:
        if self.divided and parameter not in self._owners:
            new = [p for p in _parameters(self.optimizer) if p not in self._owners]
            for each in sorted(new, key=lambda p: (not p.requires_grad, -p.numel())):
                self._owners[each] = owner = self._loads.index(min(self._loads))
                self._loads[owner] += each.numel()
        return not self.divided or self._owners[parameter] == self._grid.data.rank

    def _init_group(self, group: dict, *lists: Any, **named: Any) -> Any:
        if self.divided:
            group = {**group, "params": list(filter(self._is_mine, group["params"]))}
        result = type(self.optimizer)._init_group(self.optimizer, group, *lists, **named)  # type: ignore[attr-defined]
        if type(self.optimizer) in updates.ELEMENTWISE and not group.get("differentiable"):
            updates.prepare(self.optimizer, group, lists)
        return result

    def _send_updates(self, *_: Any) -> None:
        for parameter in _parameters(self.optimizer):
            self._is_mine(parameter)
            if local_tensor(parameter).grad is not None:
                self._grid.data.broadcast_(local_tensor(parameter), self._owners[parameter], "sending updated weights")

    def state_dict(self) -> dict[str, Any]:
        """With every replica's state, each tensor as one that is sharded over all ranks. No values travel."""
        saved = self.optimizer.state_dict()
        if not self.divided:
            return saved
        device = next(_parameters(self.optimizer)).device
        described = map_tensors(lambda t: _Elsewhere(t) if t.ndim else t.cpu(), saved["state"])
        states = {}
        for replica, theirs in enumerate(self._grid.data.gather_objects(described, "listing the optimizer's state")):
            for index, state in theirs.items():
                own = saved["state"].get(index, {})
                states[index] = {
                    key: value.view(own.get(key), replica, self._grid, device)
                    if isinstance(value, _Elsewhere)
                    else value
                    for key, value in state.items()
                }
        return {**saved, "state": dict(sorted(states.items()))}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        indices = [index for group in saved.get("param_groups", ()) for index in group["params"]]
        parameters = list(_parameters(self.optimizer))
        if len(indices) == len(parameters) and isinstance(saved.get("state"), dict):
            of = dict(zip(indices, parameters))
            mine = {
                index: state for index, state in saved["state"].items() if index not in of or self._is_mine(of[index])
            }
            states = {i: map_tensors(partial(_placed, parameter=of.get(i)), state) for i, state in mine.items()}
            saved = {**saved, "state": states}
        self.optimizer.load_state_dict(map_tensors(lambda t: whole(t) if isinstance(t, Stored) else t, saved))


def _placed(value: Any, parameter: Tensor | None) -> Any:
    if not isinstance(value, Tensor) or parameter is None:
        return value
    sharding = sharding_of(parameter) if value.shape == parameter.shape else None
    return in_cut(value, sharding) if sharding or isinstance(value, Proxy) else value


class _Elsewhere:
    """Describes a tensor of one replica."""

    def __init__(self, tensor: Tensor) -> None:
        sharding = sharding_of(tensor)
        self.shape, self.dtype = tuple(tensor.shape), tensor.dtype
        self.axis = 0 if sharding is None else sharding.axis
        self.cut: Cut | None = None if sharding is None else sharding.cut

    def view(self, own: Tensor | None, replica: int, grid: Grid, device: torch.device) -> Tensor:
        owners = np.zeros(self.shape[0]) if self.cut is None else self.cut.owners
        sharding = Sharding(grid.world, self.axis, Cut(owners + replica * grid.model.size, grid.world.size))
        if own is not None and sharding.cut.counts[grid.world.rank]:
            return wrap(local_tensor(own), sharding)
        return wrap(
            torch.empty(sharding.shape_of(self.shape, grid.world.rank), dtype=self.dtype, device=device), sharding
        )
