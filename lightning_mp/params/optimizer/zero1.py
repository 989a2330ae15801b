"""ZeRO-1 (`shard_optimizer=True`): one replica owns each parameter's optimizer state, and all replicas can read it."""

from collections import UserDict, defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_mp.comm.group import Group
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


def sharded_like(value: Any, parameter: Tensor | None, device: torch.device | None = None) -> Any:
    """Returns an item of a parameter's state, sharded as the parameter is. Collective if it was sharded otherwise."""
    if not isinstance(value, Tensor) or parameter is None:
        return value
    sharding = sharding_of(parameter) if value.shape == parameter.shape else None
    result = resharded(value, sharding, device) if sharding or isinstance(value, Proxy) else value
    if isinstance(result, ShardedTensor):
        result.label = parameter.label  # type: ignore[attr-defined]
    return result


class Owners:
    """Assigns each parameter to the replica that keeps its state and updates it."""

    def __init__(self, optimizer: Optimizer, replicas: Group) -> None:
        self._optimizer, self._replicas = optimizer, replicas
        self._owners: dict[Tensor, int] = {}
        self._loads = [0] * replicas.size  # in elements

    def of(self, parameter: Tensor) -> int:
        """Returns the parameter's owner. New parameters go to the replicas that own the least, the largest first."""
        if parameter not in self._owners:
            new = [p for p in parameters_of(self._optimizer) if p not in self._owners]
            for each in sorted(new, key=lambda p: (not p.requires_grad, -p.numel())):
                self._owners[each] = owner = self._loads.index(min(self._loads))
                self._loads[owner] += each.numel()
        return self._owners[parameter]

    def is_mine(self, parameter: Tensor) -> bool:
        return self.of(parameter) == self._replicas.rank

    def broadcast_updates(self) -> None:
        """Collective. Each owner broadcasts the parameters that it has just updated."""
        for parameter in parameters_of(self._optimizer):
            owner, local = self.of(parameter), local_tensor(parameter)
            if local.grad is not None or getattr(parameter, "sparse_grad", None) is not None:
                self._replicas.broadcast(local, owner, "broadcasting updated weights")


class Zero1State(UserDict, dict):  # type: ignore[misc]
    """`optimizer.state` as the user sees it between steps: all the state, as tensors that are sharded over all ranks.

    The first read after a step is collective, though it sends only shapes. During a step the optimizer works on `own`,
    which has the state of this replica's parameters.
    """

    def __init__(self, optimizer: Optimizer, mesh: Mesh, is_mine: Callable[[Tensor], bool]) -> None:
        self._optimizer, self._mesh, self._is_mine = optimizer, mesh, is_mine
        self.own: State = defaultdict(dict, {p: state for p, state in optimizer.state.items() if is_mine(p)})
        self._shown: State = defaultdict(dict)  # The user may keep these dicts, and edit them.
        self._snapshot: State = {}  # a copy of `_shown`, by which such edits are found
        self._is_current = False

    @property
    def data(self) -> State:  # type: ignore[override]
        if self._mesh.health.broken:
            return self.own
        if not self._is_current:
            undecided = context_of(self._mesh.model).undecided  # If there is one, only this rank may be reading.
            if undecided is None or not undecided.list_state(self._optimizer):
                self.show()
        return self._shown

    def views(self) -> tuple[State, State]:
        """Returns this replica's state, and the state that the user has been shown. It is not collective."""
        return self.own, self._shown

    def after_update(self) -> None:
        """Refreshes the dicts that the user may have kept. Collective, once the user has read the state."""
        if self._shown:
            self.show()

    def show(self) -> None:
        """Collective. Refreshes the state that the user sees."""
        for parameter, state in self.full_state().items():
            self._shown[parameter].clear()
            self._shown[parameter].update(state)
            self._snapshot[parameter] = state
        self._is_current = True

    def __missing__(self, parameter: Tensor) -> dict[str, Any]:
        return self.data[parameter]

    def __reduce__(self) -> Any:
        return self.data.__reduce__()

    def copy(self) -> Any:
        return self.data.copy()

    __copy__ = copy

    def __repr__(self) -> str:
        return f"Zero1State(owned by this replica: {dict(self.own)!r})"

    def full_state(self) -> State:
        """Collective. Returns the state of all replicas' parameters."""
        self.take_edits()
        parameters, mesh = parameters_of(self._optimizer), self._mesh
        mine = {index: self.own[p] for index, p in enumerate(parameters) if p in self.own}
        described = map_tensors(_described, mine)
        found: dict[int, dict[str, Any]] = {}
        for replica, theirs in mesh.data.distinct(described, "listing the optimizer's state").items():
            for index, state in theirs.items():
                own = mine.get(index, {})
                found[index] = {
                    key: value.view(own.get(key), replica, mesh, parameters[index])
                    if isinstance(value, _Description)
                    else own.get(key, value)
                    for key, value in state.items()
                }
        return {parameters[index]: found[index] for index in sorted(found)}

    def take_edits(self) -> None:
        """Collective. Applies the user's changes of the state to `own`, which is about to be used."""
        self._is_current, state = False, self._optimizer.state
        if state is not self and state is not self.own:  # `load_state_dict` or the user has replaced it.
            self._shown, self._snapshot = defaultdict(dict, state), {}
            self.own.clear()
            self._optimizer.state = self  # type: ignore[assignment]
        if not self._shown and not self._snapshot:  # The user has not read the state.
            return
        for parameter in parameters_of(self._optimizer):
            shown, snapshot = self._shown.get(parameter, {}), self._snapshot.pop(parameter, {})
            own = self.own[parameter] if self._is_mine(parameter) else {}
            for key in snapshot.keys() - shown.keys():
                own.pop(key, None)
            for key, value in shown.items():
                if key not in snapshot or value is not snapshot[key]:
                    own[key] = sharded_like(value, parameter)
                elif isinstance(value, Proxy) and key in own and not isinstance(own[key], Proxy):
                    # Each rank of the replica has a copy, and an in-place edit has reached only the first one's.
                    self._mesh.model.broadcast(own[key], 0, "broadcasting the optimizer's edited state")
            if shown:
                self._snapshot[parameter] = dict(shown)
            if not own:
                self.own.pop(parameter, None)


def _described(tensor: Tensor) -> Any:
    """Returns what to tell the other replicas about a tensor. Sparse tensors and scalars are sent with their values."""
    if tensor.is_sparse:
        return tensor.cpu()
    return _Description(tensor) if tensor.ndim or not tensor.is_cpu else tensor


class _Description:
    """Describes a tensor that one replica owns."""

    def __init__(self, tensor: Tensor) -> None:
        sharding = sharding_of(tensor)
        self.shape, self.dtype, self.is_cpu = tuple(tensor.shape), tensor.dtype, tensor.is_cpu
        self.axis = 0 if sharding is None else sharding.axis
        self.cut: Cut | None = None if sharding is None else sharding.cut
        self.scalar = None if tensor.ndim else tensor.cpu()  # such as the `step` that fused kernels keep on the device

    def view(self, own: Tensor | None, replica: int, mesh: Mesh, parameter: Tensor) -> Tensor:
        """Returns the tensor as one that is sharded over all ranks. Other replicas' shards of it are empty."""
        if self.scalar is not None:
            return self.scalar.to(parameter.device) if own is None else own
        within = Replicate(mesh.model) if self.cut is None else Shard(mesh.model, self.axis, self.cut)
        sharding = Layout(mesh, within, Owned(replica)).over_world(self.shape[0])
        label = f"the optimizer's state of {parameter.label if isinstance(parameter, Proxy) else 'a weight'}"
        if own is not None and sharding.cut.counts[mesh.world.rank]:
            return wrap(local_tensor(own), sharding, label=label)
        shape, device = sharding.shape_of(self.shape, mesh.world.rank), "cpu" if self.is_cpu else parameter.device
        return wrap(torch.empty(shape, dtype=self.dtype, device=device), sharding, label=label)
