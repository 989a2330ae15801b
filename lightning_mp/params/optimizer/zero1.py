"""`optimizer.state` under `shard_optimizer` (ZeRO-1): one replica keeps each parameter's state, and all can use it."""

from collections import UserDict, defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_mp.comm.mesh import Mesh
from lightning_mp.params.layout import Layout, Owned
from lightning_mp.params.optimizer.order import parameters_of
from lightning_mp.params.reshard import resharded
from lightning_mp.tensor.containers import map_tensors
from lightning_mp.tensor.context import context_of
from lightning_mp.tensor.cut import Cut
from lightning_mp.tensor.placement import Replicate, Shard
from lightning_mp.tensor.sharded import Proxy, ShardedTensor, local_tensor, sharding_of, wrap

State = dict[Any, dict[str, Any]]


def placed(value: Any, parameter: Tensor | None, device: torch.device | None = None) -> Any:
    """An item of a parameter's state, cut as the parameter is. Collective if it is sharded in another way."""
    if not isinstance(value, Tensor) or parameter is None:
        return value
    sharding = sharding_of(parameter) if value.shape == parameter.shape else None
    result = resharded(value, sharding, device) if sharding or isinstance(value, Proxy) else value
    if isinstance(result, ShardedTensor):
        result.label = parameter.label  # type: ignore[attr-defined]
    return result


class Zero1State(UserDict, dict):  # type: ignore[misc]
    """What the user sees between the updates: all the state, each tensor as one that is sharded over all ranks.

    The first look after an update is collective, though no values travel. `own` is what the optimizer works on.
    """

    def __init__(self, optimizer: Optimizer, mesh: Mesh, is_mine: Callable[[Tensor], bool]) -> None:
        self._optimizer, self._mesh, self._is_mine = optimizer, mesh, is_mine
        self.own: State = defaultdict(dict, {p: state for p, state in optimizer.state.items() if is_mine(p)})
        self._shown: State = defaultdict(dict)  # the user may keep and edit these dicts,
        self._given: State = {}  # which held this when they were last compared
        self._is_current = False

    @property
    def data(self) -> State:  # type: ignore[override]
        if self._mesh.health.broken:
            return self.own
        if not self._is_current:
            undecided = context_of(self._mesh.model).undecided  # if there is one, only this rank may be looking
            if undecided is None or not undecided.list_state(self._optimizer):
                self.show()
        return self._shown

    def views(self) -> tuple[State, State]:
        """The state as the optimizer has it, and as far as the user has been shown it. It takes no collective."""
        return self.own, self._shown

    def after_update(self) -> None:
        """Collective once the user has looked, and so may have kept a parameter's dict."""
        if self._shown:
            self.show()

    def show(self) -> None:
        """Collective."""
        for parameter, state in self.everything().items():
            self._shown[parameter].clear()
            self._shown[parameter].update(state)
            self._given[parameter] = state
        self._is_current = True

    def __missing__(self, parameter: Tensor) -> dict[str, Any]:
        return self.data[parameter]

    def __reduce__(self) -> Any:
        return self.data.__reduce__()

    def copy(self) -> Any:
        return self.data.copy()

    __copy__ = copy

    def __repr__(self) -> str:
        return f"Zero1State(this replica's part: {dict(self.own)!r})"

    def everything(self) -> State:
        """Collective. Every replica's state."""
        self.take_edits()
        parameters, mesh = parameters_of(self._optimizer), self._mesh
        mine = {place: self.own[p] for place, p in enumerate(parameters) if p in self.own}
        described = map_tensors(_described, mine)
        found: dict[int, dict[str, Any]] = {}
        for replica, theirs in mesh.data.distinct(described, "listing the optimizer's state").items():
            for place, state in theirs.items():
                own = mine.get(place, {})
                found[place] = {
                    key: value.view(own.get(key), replica, mesh, parameters[place])
                    if isinstance(value, _Elsewhere)
                    else own.get(key, value)
                    for key, value in state.items()
                }
        return {parameters[place]: found[place] for place in sorted(found)}

    def take_edits(self) -> None:
        """Collective. Carries what the user has changed or replaced into `own`, which is about to be used."""
        self._is_current, state = False, self._optimizer.state
        if state is not self and state is not self.own:  # by `load_state_dict`, or by hand
            self._shown, self._given = defaultdict(dict, state), {}
            self.own.clear()
            self._optimizer.state = self  # type: ignore[assignment]
        if not self._shown and not self._given:  # the user has not looked
            return
        for parameter in parameters_of(self._optimizer):
            shown, given = self._shown.get(parameter, {}), self._given.pop(parameter, {})
            own = self.own[parameter] if self._is_mine(parameter) else {}
            for key in given.keys() - shown.keys():
                own.pop(key, None)
            for key, value in shown.items():
                if key not in given or value is not given[key]:
                    own[key] = placed(value, parameter)
                elif isinstance(value, Proxy) and key in own and not isinstance(own[key], Proxy):
                    # Each rank of the replica has a copy, and an edit in place has reached only the first one's.
                    self._mesh.model.broadcast(own[key], 0, "sending the optimizer's edited state")
            if shown:
                self._given[parameter] = dict(shown)
            if not own:
                self.own.pop(parameter, None)


def _described(tensor: Tensor) -> Any:
    """A sparse tensor cannot be sharded, so it travels."""
    if tensor.is_sparse:
        return tensor.cpu()
    return _Elsewhere(tensor) if tensor.ndim or not tensor.is_cpu else tensor


class _Elsewhere:
    """Describes a tensor of one replica."""

    def __init__(self, tensor: Tensor) -> None:
        sharding = sharding_of(tensor)
        self.shape, self.dtype, self.is_cpu = tuple(tensor.shape), tensor.dtype, tensor.is_cpu
        self.axis = 0 if sharding is None else sharding.axis
        self.cut: Cut | None = None if sharding is None else sharding.cut
        self.scalar = None if tensor.ndim else tensor.cpu()  # such as the `step` that fused kernels keep on the device

    def view(self, own: Tensor | None, replica: int, mesh: Mesh, parameter: Tensor) -> Tensor:
        if self.scalar is not None:
            return self.scalar.to(parameter.device) if own is None else own
        within = Replicate(mesh.model) if self.cut is None else Shard(mesh.model, self.axis, self.cut)
        sharding = Layout(mesh, within, Owned(replica)).over_world(self.shape[0])
        label = f"the optimizer's state of {parameter.label if isinstance(parameter, Proxy) else 'a weight'}"
        if own is not None and sharding.cut.counts[mesh.world.rank]:
            return wrap(local_tensor(own), sharding, label=label)
        shape, device = sharding.shape_of(self.shape, mesh.world.rank), "cpu" if self.is_cpu else parameter.device
        return wrap(torch.empty(shape, dtype=self.dtype, device=device), sharding, label=label)
