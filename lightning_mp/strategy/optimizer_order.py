"""Puts each rank's optimizers in rank 0's order, by the names of the parameters.

An optimizer that was built from a set has another order in each process. Its state is saved, loaded and divided by
position, and its collectives run in its order.
"""

import sys
from collections.abc import Sequence
from typing import Any

from torch import nn

from lightning_mp.comm.grid import Grid

Groups = list[list[str]]  # the names in each parameter group of one optimizer


class OptimizerOrder:
    def __init__(self, module: nn.Module, grid: Grid, divided: bool) -> None:
        self._module, self._grid, self._divided = module, grid, divided
        self._known: list[tuple[Any, list[int]]] = []  # each optimizer, with the sizes of its groups

    def follow(self, optimizers: Sequence[Any], schedulers: Sequence[Any]) -> bool:
        """Collective, and true, if an optimizer or a group of parameters is new."""
        independent = self._grid.model.size == 1 and not self._divided  # such ranks may change theirs as they like
        if _sizes(optimizers) == self._known or (self._known and independent):
            return False
        _align(optimizers, schedulers, self._module, self._grid, self._divided)
        self._known = _sizes(optimizers)
        return True


def _sizes(optimizers: Sequence[Any]) -> list[tuple[Any, list[int]]]:
    return [(each, [len(group["params"]) for group in each.param_groups]) for each in optimizers]


def _align(optimizers: Sequence[Any], schedulers: Sequence[Any], module: nn.Module, grid: Grid, divided: bool) -> None:
    """Collective. As under DDP, replicas may optimize different parameters, unless they are to divide the state."""
    names = {id(parameter): name for name, parameter in module.named_parameters()}

    def name_of(parameter: nn.Parameter) -> str:
        return names[id(parameter)] if id(parameter) in names else f"a tensor of {tuple(parameter.shape)}"

    for optimizer in optimizers:
        _refuse_division_by_rank(optimizer, grid)
    mine = [[[name_of(p) for p in group["params"]] for group in each.param_groups] for each in optimizers]
    everyones = grid.world.gather_objects(mine, "comparing the optimizers")
    peers = grid.world.size if divided else grid.model.size
    models = [_model_for(rank, everyones, rank - rank % peers) for rank in range(grid.world.size)]
    for place, optimizer in enumerate(optimizers):
        _reorder(optimizer, mine[place], everyones[models[grid.world.rank]][place], schedulers)
    orders = [[list(map(sorted, groups)) for groups in each] for each in everyones]
    if any(orders[rank] != orders[model] for rank, model in enumerate(models)):  # schedulers have a list of the groups
        states = grid.world.gather_objects([each.state_dict() for each in schedulers], "comparing the schedulers")
        for scheduler, state in zip(schedulers, states[models[grid.world.rank]]):
            scheduler.load_state_dict(state)


def _model_for(rank: int, everyones: list[list[Groups]], leader: int) -> int:
    """The rank whose order `rank` takes. It must at least have the same groups as its `leader`."""
    first, leaders, mine = ([sorted(map(sorted, groups)) for groups in everyones[r]] for r in (0, leader, rank))
    if mine != leaders:
        places = [
            {(name, number, tuple(group)) for number, groups in enumerate(each) for group in groups for name in group}
            for each in (mine, leaders)
        ]
        name = min(places[0] ^ places[1], default=["a parameter"])[0]
        raise ValueError(
            f"The optimizers of rank {rank} and rank {leader} differ in where they have {name}. These ranks need the "
            "same optimizers in the same order, with the same parameter groups: sort any set that they are made from. "
            "To divide an optimizer's work among the ranks, use shard_optimizer=True."
        )
    return 0 if mine == first else leader


def _permutation(mine: Sequence[Any], wanted: Sequence[Any]) -> list[int]:
    """For each place in `wanted`, the place of its item in `mine`. Equal items keep their order."""
    ranked = (sorted(range(len(items)), key=items.__getitem__) for items in (wanted, mine))
    return [source for _, source in sorted(zip(*ranked))]


def _permute(items: list[Any], order: list[int]) -> None:
    if order != sorted(order):
        items[:] = [items[place] for place in order]


def _reorder(optimizer: Any, mine: Groups, wanted: Groups, schedulers: Sequence[Any]) -> None:
    order = _permutation(list(map(sorted, mine)), list(map(sorted, wanted)))
    _permute(optimizer.param_groups, order)
    for group, place, names in zip(optimizer.param_groups, order, wanted):
        for key in group.keys() & {"params", "param_names"}:
            _permute(group[key], _permutation(mine[place], names))
    waiting = [each for each in schedulers if getattr(each, "optimizer", None) is optimizer]
    for scheduler in waiting:
        waiting += getattr(scheduler, "_schedulers", [])
        if hasattr(scheduler, "lr_lambdas"):  # functions are no part of its state
            _permute(scheduler.lr_lambdas, order)


def _refuse_division_by_rank(optimizer: Any, grid: Grid) -> None:
    zero = getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", ())
    if isinstance(optimizer, zero) and optimizer.world_size > grid.data.size:
        raise ValueError(
            "ZeroRedundancyOptimizer gives each parameter to one rank, which holds only a slice of it. Use the plain "
            "optimizer, and shard_optimizer=True to divide its state among the replicas."
        )
