"""Lets optimizers save, load and update in rank 0's order, which is found by the names of the parameters.

An optimizer that was built from a set has another order in each process. But its state is saved, loaded and sharded by
position, and its collectives run in its order. Outside those calls it keeps the order that the user gave it.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_mp._compat.optimizers import takes_state_dict_hooks, takes_step_hooks
from lightning_mp.comm.mesh import Mesh
from lightning_mp.params.placement import is_data_sharded
from lightning_mp.tensor.containers import tensors_in

Groups = list[list[str]]  # the names in each parameter group of one optimizer
Positions = dict[int, int]  # maps a parameter's id to its position among all of an optimizer's parameters

_AGREED = "_lightning_mp_order"  # An optimizer whose order is not rank 0's has its `Positions` in this attribute.


def parameters_of(optimizer: Any) -> list[Tensor]:
    """Returns the optimizer's parameters, in the same order on all ranks."""
    parameters, positions = _in_own_order(optimizer), vars(optimizer).get(_AGREED)
    return parameters if positions is None else sorted(parameters, key=lambda p: positions.get(id(p), len(positions)))


def _in_own_order(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def wrap_closures(run: Callable[[Callable], Any], args: tuple, kwargs: dict) -> tuple[tuple, dict]:
    """Returns the arguments that a step's pre-hook was given, with each closure replaced by `run(closure)`."""

    def wrapped(value: Any) -> Any:
        return partial(run, value) if callable(value) else value

    return (args[0], *map(wrapped, args[1:])), {key: wrapped(value) for key, value in kwargs.items()}


class OptimizerOrder:
    """Compares the ranks' optimizers. As under DDP, replicas may optimize different parameters, unless they shard."""

    def __init__(self, module: nn.Module, mesh: Mesh, replicas_shard: bool) -> None:
        self._module, self._mesh = module, mesh
        # This many adjacent ranks must optimize the same parameters.
        self._peers = mesh.world.size if replicas_shard else mesh.model.size
        self._known: list[tuple[Any, list[int]]] = []  # each optimizer, with the sizes of its groups

    def follow(self, optimizers: Sequence[Any], schedulers: Sequence[Any]) -> bool:
        """Agrees on an order, collectively, if an optimizer or a parameter group is new. Returns whether one is."""
        sizes = [(each, [len(group["params"]) for group in each.param_groups]) for each in optimizers]
        if sizes == self._known or (self._known and self._peers == 1):
            return False
        self._known, world = sizes, self._mesh.world
        names = {id(parameter): name for name, parameter in self._module.named_parameters()}
        mine = [[[_name(p, names) for p in group["params"]] for group in each.param_groups] for each in optimizers]
        by_rank = world.gather_objects(mine, "comparing the optimizers")
        if by_rank.count(by_rank[0]) < world.size:  # Every rank raises if any two do not match.
            for rank in range(world.size):
                _reference_for(rank, by_rank, rank - rank % self._peers)
        reference = _reference_for(world.rank, by_rank, world.rank - world.rank % self._peers)
        for optimizer, own, wanted in zip(optimizers, mine, by_rank[reference]):
            _reject_torchs_zero(optimizer, self._mesh)
            if own != wanted:
                is_first = _AGREED not in vars(optimizer)
                vars(optimizer)[_AGREED] = _positions(optimizer, own, wanted)
                if is_first:
                    has_schedule = any(getattr(each, "optimizer", None) is optimizer for each in schedulers)
                    groups_differ = list(map(sorted, own)) != list(map(sorted, wanted))
                    _Reordering(optimizer).install(self._peers > 1, can_load=not (has_schedule and groups_differ))
        return True


def _name(parameter: Tensor, names: dict[int, str]) -> str:
    return names[id(parameter)] if id(parameter) in names else f"a tensor of {tuple(parameter.shape)}"


def _reference_for(rank: int, by_rank: list[list[Groups]], leader: int) -> int:
    """Returns the rank whose order `rank` takes. Raises unless it has the same parameter groups as its `leader`."""
    first, leaders, mine = ([sorted(map(sorted, groups)) for groups in by_rank[r]] for r in (0, leader, rank))
    if mine != leaders:
        entries = [
            {(name, number, len(group)) for number, groups in enumerate(each) for group in groups for name in group}
            for each in (mine, leaders)
        ]
        name = min(entries[0] ^ entries[1], default=["a parameter"])[0]
        raise ValueError(
            f"The optimizers of rank {rank} and rank {leader} differ in where they have {name}. These ranks need the "
            "same optimizers in the same order, with the same parameter groups: sort any set that they are made from. "
            "To shard an optimizer's work over the ranks, use shard_optimizer=True."
        )
    return 0 if mine == first else leader


def _positions(optimizer: Any, own: Groups, wanted: Groups) -> Positions:
    parameters = _in_own_order(optimizer)
    theirs, mine = (sorted(enumerate(chain(*groups)), key=lambda pair: pair[1]) for groups in (wanted, own))
    return {id(parameters[source]): position for (position, _), (source, _) in zip(theirs, mine)}


class _Reordering:
    """Sorts an optimizer's groups and their parameters during its `state_dict`, `load_state_dict` and `step`."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer, self._depth = optimizer, 0
        self._own: Positions = {}

    def install(self, in_steps: bool, can_load: bool) -> None:
        outer = self._optimizer
        parts = [outer, *(each for each in vars(outer).values() if isinstance(each, Optimizer))]  # It may wrap others.
        for part in parts:
            if takes_state_dict_hooks(part):
                part.register_state_dict_pre_hook(self._enter)
                part.register_state_dict_post_hook(self._leave)
                part.register_load_state_dict_pre_hook(self._enter if can_load else _reject_loading)
                part.register_load_state_dict_post_hook(self._leave)
        # An optimizer's own tensors, such as Lookahead's slow weights, follow the user's order. Its steps keep that.
        others = [value for name, value in vars(outer).items() if name not in ("state", "param_groups", "defaults")]
        others += [value for group in outer.param_groups for key, value in group.items() if key != "params"]
        if in_steps and takes_step_hooks(outer) and not any(t.ndim for t in tensors_in(others)):
            outer.register_step_pre_hook(self._before_step)
            outer.register_step_post_hook(self._leave)

    def _before_step(self, _: Any, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        def in_own_order(closure: Callable) -> Any:
            self._leave()
            result = closure()
            self._enter()
            return result

        self._enter()
        return wrap_closures(in_own_order, args, kwargs)

    def _enter(self, *_: Any) -> None:
        self._depth += 1
        if self._depth == 1:
            self._own = {id(parameter): position for position, parameter in enumerate(_in_own_order(self._optimizer))}
            self._sort(vars(self._optimizer)[_AGREED])

    def _leave(self, *_: Any) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._sort(self._own)

    def _sort(self, positions: Positions) -> None:
        def position(parameter: Tensor) -> int:
            return positions.get(id(parameter), len(positions))

        groups = self._optimizer.param_groups
        for group in groups:
            order = sorted(range(len(group["params"])), key=[position(p) for p in group["params"]].__getitem__)
            for key in group.keys() & {"params", "param_names"}:
                group[key][:] = [group[key][index] for index in order]
        filled = iter(sorted((group for group in groups if group["params"]), key=lambda g: position(g["params"][0])))
        groups[:] = [next(filled) if group["params"] else group for group in groups]


def _reject_loading(*_: Any) -> None:
    raise ValueError(
        "its parameter groups have another order on each rank, so its scheduler would give them each other's rates. "
        "Sort the set that the groups are made from."
    )


def _reject_torchs_zero(optimizer: Any, mesh: Mesh) -> None:
    zero = getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", ())
    if isinstance(optimizer, zero) and (
        optimizer.world_size > mesh.data.size or any(map(is_data_sharded, parameters_of(optimizer)))
    ):
        raise ValueError(
            "ZeroRedundancyOptimizer gives each parameter to one rank, which holds only a shard of it. Use the plain "
            "optimizer, and shard_optimizer=True to shard its state over the replicas."
        )
