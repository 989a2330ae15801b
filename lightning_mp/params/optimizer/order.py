"""Lets optimizers save, load and update in rank 0's order, which is found by the names of the parameters.

An optimizer that was built from a set has another order in each process. Its state is saved, loaded and divided by
position, and its collectives run in its order. Between those calls it has the order that the user gave it.
"""

import sys
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_mp._compat.optimizers import takes_state_dict_hooks, takes_step_hooks
from lightning_mp.comm.mesh import Mesh
from lightning_mp.params.fsdp.shards import is_fsdp
from lightning_mp.tensor.containers import tensors_in

Groups = list[list[str]]  # the names in each parameter group of one optimizer
Places = dict[int, int]  # a parameter's id -> its place among all of an optimizer's

_AGREED = "_lightning_mp_order"  # an optimizer's attribute for its `Places`, where its order is not rank 0's


def parameters_of(optimizer: Any) -> list[Tensor]:
    """In the same order on all ranks."""
    parameters, places = [p for group in optimizer.param_groups for p in group["params"]], vars(optimizer).get(_AGREED)
    return parameters if places is None else sorted(parameters, key=lambda p: places.get(id(p), len(places)))


class OptimizerOrder:
    """As under DDP, replicas may optimize different parameters, unless they are to divide the state."""

    def __init__(self, module: nn.Module, mesh: Mesh, divided: bool) -> None:
        self._module, self._mesh = module, mesh
        self._peers = mesh.world.size if divided else mesh.model.size  # adjacent ranks that must optimize the same
        self._known: list[tuple[Any, list[int]]] = []  # each optimizer, with the sizes of its groups

    def follow(self, optimizers: Sequence[Any], schedulers: Sequence[Any]) -> bool:
        """Collective, and true, if an optimizer or a group of parameters is new."""
        sizes = [(each, [len(group["params"]) for group in each.param_groups]) for each in optimizers]
        if sizes == self._known or (self._known and self._peers == 1):
            return False
        self._known, world = sizes, self._mesh.world
        names = {id(parameter): name for name, parameter in self._module.named_parameters()}
        mine = [[[_name(p, names) for p in group["params"]] for group in each.param_groups] for each in optimizers]
        everyones = world.gather_objects(mine, "comparing the optimizers")
        if everyones.count(everyones[0]) < world.size:  # every rank raises if any two do not match
            for rank in range(world.size):
                _model_for(rank, everyones, rank - rank % self._peers)
        model = _model_for(world.rank, everyones, world.rank - world.rank % self._peers)
        for optimizer, own, wanted in zip(optimizers, mine, everyones[model]):
            _refuse_division_by_rank(optimizer, self._mesh)
            if own != wanted:
                is_first = _AGREED not in vars(optimizer)
                vars(optimizer)[_AGREED] = _places(optimizer, own, wanted)
                if is_first:
                    has_schedule = any(getattr(each, "optimizer", None) is optimizer for each in schedulers)
                    groups_differ = list(map(sorted, own)) != list(map(sorted, wanted))
                    _Reordering(optimizer).install(self._peers > 1, can_load=not (has_schedule and groups_differ))
        return True


def _name(parameter: Tensor, names: dict[int, str]) -> str:
    return names[id(parameter)] if id(parameter) in names else f"a tensor of {tuple(parameter.shape)}"


def _model_for(rank: int, everyones: list[list[Groups]], leader: int) -> int:
    """The rank whose order `rank` takes. It must at least have the same groups as its `leader`."""
    first, leaders, mine = ([sorted(map(sorted, groups)) for groups in everyones[r]] for r in (0, leader, rank))
    if mine != leaders:
        places = [
            {(name, number, len(group)) for number, groups in enumerate(each) for group in groups for name in group}
            for each in (mine, leaders)
        ]
        name = min(places[0] ^ places[1], default=["a parameter"])[0]
        raise ValueError(
            f"The optimizers of rank {rank} and rank {leader} differ in where they have {name}. These ranks need the "
            "same optimizers in the same order, with the same parameter groups: sort any set that they are made from. "
            "To divide an optimizer's work among the ranks, use shard_optimizer=True."
        )
    return 0 if mine == first else leader


def _places(optimizer: Any, own: Groups, wanted: Groups) -> Places:
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    theirs, mine = (sorted(enumerate(chain(*groups)), key=lambda pair: pair[1]) for groups in (wanted, own))
    return {id(parameters[source]): place for (place, _), (source, _) in zip(theirs, mine)}


class _Reordering:
    """Sorts an optimizer's groups and their parameters for the length of a call."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer, self._depth = optimizer, 0
        self._own: Places = {}

    def install(self, in_steps: bool, can_load: bool) -> None:
        outer = self._optimizer
        parts = [outer, *(each for each in vars(outer).values() if isinstance(each, Optimizer))]  # of a wrapper
        for part in parts:
            if takes_state_dict_hooks(part):
                part.register_state_dict_pre_hook(self._enter)
                part.register_state_dict_post_hook(self._leave)
                part.register_load_state_dict_pre_hook(self._enter if can_load else _refuse_to_load)
                part.register_load_state_dict_post_hook(self._leave)
        # Tensors of its own, such as Lookahead's slow weights, line up with the parameters as they are.
        others = [value for name, value in vars(outer).items() if name not in ("state", "param_groups", "defaults")]
        others += [value for group in outer.param_groups for key, value in group.items() if key != "params"]
        if in_steps and takes_step_hooks(outer) and not any(t.ndim for t in tensors_in(others)):
            outer.register_step_pre_hook(self._before_step)
            outer.register_step_post_hook(self._leave)

    def _before_step(self, _: Any, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        def in_own_order(closure: Callable) -> Callable:
            def call() -> Any:
                self._leave()
                result = closure()
                self._enter()
                return result

            return call if callable(closure) else closure

        self._enter()
        return (args[0], *map(in_own_order, args[1:])), {key: in_own_order(value) for key, value in kwargs.items()}

    def _enter(self, *_: Any) -> None:
        self._depth += 1
        if self._depth == 1:
            parameters = (p for group in self._optimizer.param_groups for p in group["params"])
            self._own = {id(parameter): place for place, parameter in enumerate(parameters)}
            self._sort(vars(self._optimizer)[_AGREED])

    def _leave(self, *_: Any) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._sort(self._own)

    def _sort(self, places: Places) -> None:
        def place(parameter: Tensor) -> int:
            return places.get(id(parameter), len(places))

        groups = self._optimizer.param_groups
        for group in groups:
            order = sorted(range(len(group["params"])), key=[place(p) for p in group["params"]].__getitem__)
            for key in group.keys() & {"params", "param_names"}:
                group[key][:] = [group[key][index] for index in order]
        filled = iter(sorted((group for group in groups if group["params"]), key=lambda g: place(g["params"][0])))
        groups[:] = [next(filled) if group["params"] else group for group in groups]


def _refuse_to_load(*_: Any) -> None:
    raise ValueError(
        "its parameter groups have another order on each rank, so its scheduler would give them each other's rates. "
        "Sort the set that the groups are made from."
    )


def _refuse_division_by_rank(optimizer: Any, mesh: Mesh) -> None:
    zero = getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", ())
    if isinstance(optimizer, zero) and (
        optimizer.world_size > mesh.data.size or any(map(is_fsdp, parameters_of(optimizer)))
    ):
        raise ValueError(
            "ZeroRedundancyOptimizer gives each parameter to one rank, which holds only a slice of it. Use the plain "
            "optimizer, and shard_optimizer=True to divide its state among the replicas."
        )
