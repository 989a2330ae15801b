"""Keeps a module cut as the latest plan says: first a guess from its structure, then what its first step shows."""

import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import torch
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import nn
from torch.optim import Optimizer

from lightning_mp.checkpoint.weights import pending_weights
from lightning_mp.comm.group import Group
from lightning_mp.comm.mesh import Mesh
from lightning_mp.engine.config import Config
from lightning_mp.engine.module_state import broadcast_attributes, broadcast_weights
from lightning_mp.parallel import aliases
from lightning_mp.parallel.deferred import materialise
from lightning_mp.parallel.linear import show_cuts
from lightning_mp.parallel.optimizer.order import parameters_of
from lightning_mp.parallel.optimizer.sharded import follow_parameter
from lightning_mp.parallel.reshard import reshard_with_copies, unshard
from lightning_mp.planning.discovery import can_shard
from lightning_mp.planning.plan import Plan
from lightning_mp.planning.planner import make_plan
from lightning_mp.planning.trace import Trace, Tracer, guess
from lightning_mp.tensor import heap
from lightning_mp.tensor.collectives import Shard
from lightning_mp.tensor.containers import tensors_in
from lightning_mp.tensor.sharded import ShardedTensor, live, sharding_of
from lightning_mp.tensor.sketch import check_agreement

_traces: weakref.WeakKeyDictionary[nn.Module, Trace] = weakref.WeakKeyDictionary()  # of modules that stay sharded
_reported: weakref.WeakKeyDictionary[nn.Module, dict[str, str]] = weakref.WeakKeyDictionary()


def is_sharded(module: nn.Module) -> bool:
    return any(isinstance(parameter, ShardedTensor) for parameter in module.parameters())


def _by_name(module: nn.Module) -> dict[str, nn.Parameter]:
    """Layers that were made from a set are registered in another order on each rank."""
    return dict(sorted(module.named_parameters(), key=lambda pair: pair[0]))


class Sharder:
    """`agreeing` is the group that must follow one plan, and `ranks` the number of slices."""

    def __init__(self, module: nn.Module, mesh: Mesh, config: Config, agreeing: Group, ranks: int) -> None:
        self._module, self._mesh, self._config, self._agreeing, self._ranks = module, mesh, config, agreeing, ranks
        self._older = weakref.WeakValueDictionary(live)  # sharded tensors of other runs
        self._holders: dict[int, int] = {}  # of each parameter's memory, when it was last cut
        self._trace = guess(module)
        known = _traces.pop(module, None)
        if known and {(a.weight, a.shape) for a in self._trace.layers} <= {(a.weight, a.shape) for a in known.layers}:
            self._trace = known if known.parameters == self._trace.parameters else self._trace
        self.plan: Plan = self._make_plan()

    def _make_plan(self) -> Plan:
        config = self._config
        plan = make_plan(self._trace, self._ranks, config.plan, config.min_shard_size, config.layerwise)
        return self._agreeing.broadcast_object(plan, 0, "agreeing on the plan")

    def _cuts(self) -> dict[str, tuple[Shard, str, bool]]:
        """For the layers that still have the shape that they were planned with."""
        shapes = {name: p.shape for name, p in self._module.named_parameters() if not nn.parameter.is_lazy(p)}
        return {
            name: (Shard(self._mesh.model, axis, cut), choice.layer.name, not choice.paired)
            for name, (axis, cut, choice) in self.plan.cuts().items()
            if shapes.get(choice.layer.weight) == choice.layer.shape
            and shapes.get(name) in (choice.layer.shape, (cut.size,))
        }

    def start(self, loaded_later: Collection[str] = ()) -> None:
        """Shard rank 0's module. Tensors on the meta device get values, but for those that are `loaded_later`."""
        module, mesh = self._module, self._mesh
        broadcast_weights(module, mesh.world)
        if not self._config.layerwise:
            broadcast_attributes(module, mesh.model)
        if materialise.has_meta(module):
            shardings = {name: cut[0] for name, cut in self._cuts().items()}
            materialise.materialise(module, shardings, pending_weights(module), loaded_later, mesh.world)
        self.apply([])

    def apply(self, optimizers: Sequence[Optimizer]) -> None:
        cuts, parameters = self._cuts(), _by_name(self._module)
        wanted = {name: cuts.get(name, (None, name, False)) for name in parameters}
        moving = {name: p for name, p in parameters.items() if sharding_of(p) != wanted[name][0]}
        shared = aliases.newly_shared(moving, self._holders, self._agreeing)
        if shared:
            rank_zero_warn(
                f"{len(shared)} weights, such as {min(shared)}, keep their first cut and not the plan's, since a view "
                "of them is kept somewhere. That costs only speed. Keep a `.clone()` instead, if that serves."
            )
        for name, parameter in parameters.items():
            if name not in shared and (name in cuts or isinstance(parameter, ShardedTensor)):
                reshard_with_copies(parameter, *wanted[name])
                for optimizer in optimizers if name in moving else ():
                    follow_parameter(optimizer, parameter)
            if can_shard(parameter) and (id(parameter) not in self._holders or (name in moving and name not in shared)):
                self._holders[id(parameter)] = aliases.holders(parameter)
        show_cuts(self._module)
        heap.release()

    def rejoin(self, optimizers: Sequence[Optimizer]) -> None:
        """Let parameters share the memory of the ordinary tensors that were assigned to them."""
        for parameter in aliases.rejoin(_by_name(self._module).values(), self._mesh.model):
            self._holders[id(parameter)] = 0
            for optimizer in optimizers:
                follow_parameter(optimizer, parameter)
            show_cuts(self._module)

    @contextmanager
    def tracing(self, report: bool) -> Iterator[Tracer]:
        """Plan anew from the step inside. `apply` then follows that plan."""
        tracer = Tracer(self._module, compares=not self._config.layerwise)
        with tracer.tracing():
            yield tracer
        if not self._config.layerwise:
            check_agreement(tracer.sketches, self._mesh.model)
        self._trace = tracer.trace
        self.plan = self._make_plan()
        if not report or _reported.get(self._module) == dict(self.plan):
            return
        _reported[self._module] = dict(self.plan)
        if self.plan.sharded_share:
            rank_zero_info(f"\nlightning_mp: {self.plan}")  # a progress bar may be on the line
        else:
            rank_zero_warn(
                "Nothing was sharded, so the model-parallel ranks all do the same work. Lower min_shard_size, or use "
                f"model_parallel_size=1 for data parallelism.\n{self.plan}"
            )

    def keep(self) -> None:
        _traces[self._module] = self._trace

    def unshard(self, optimizers: Sequence[Optimizer]) -> None:
        owned: list[torch.Tensor] = list(_by_name(self._module).values())
        for optimizer in optimizers:
            states, parameters = getattr(optimizer, "state", {}), parameters_of(optimizer)
            places = {id(parameter): place for place, parameter in enumerate(parameters)}
            owned += tensors_in([states[key] for key in sorted(states, key=lambda key: places.get(id(key), -1))])
        unshard(owned, self._mesh.model, set(self._older))
        show_cuts(self._module)
