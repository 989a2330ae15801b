"""Keeps a module sharded as a plan says."""

import math
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_mp._compat.dynamo import recheck_parameters
from lightning_mp._compat.notices import rank_zero_warn
from lightning_mp.checkpoint.weights import pending_weights
from lightning_mp.comm.group import Group
from lightning_mp.comm.mesh import Mesh
from lightning_mp.init import materialise
from lightning_mp.params import aliases, four_bit
from lightning_mp.params.host_memory import lack_of_room
from lightning_mp.params.linear import show_cuts
from lightning_mp.params.optimizer.order import parameters_of
from lightning_mp.params.optimizer.sharded import follow_parameter
from lightning_mp.params.placement import first_long_axis, fsdp_placement
from lightning_mp.params.reshard import reshard_with_copies, unshard
from lightning_mp.params.sparse_mean import sparse_tables
from lightning_mp.plan.discovery import TABLES, can_shard, layer_name, unshardable_tensors
from lightning_mp.plan.plan import Plan
from lightning_mp.tensor import heap, sparse
from lightning_mp.tensor.containers import tensors_in
from lightning_mp.tensor.context import find_context
from lightning_mp.tensor.placement import Shard
from lightning_mp.tensor.sharded import ShardedParameter, ShardedTensor, sharding_of


class _Target(NamedTuple):
    """How a plan shards one parameter."""

    sharding: Shard | None
    label: str
    gathers_output: bool = False


def _by_name(module: nn.Module) -> dict[str, nn.Parameter]:
    """Returns the parameters sorted by name. Layers that were built from a set have another order on each rank."""
    return dict(sorted(module.named_parameters(), key=lambda pair: pair[0]))


def _fsdp_shardable(root: nn.Module) -> dict[str, nn.Parameter]:
    """Returns the parameters that FSDP can shard, by name."""
    unshardable = set(unshardable_tensors(root))
    for module in root.modules():
        # `max_norm` edits the rows of a replica's samples.
        if isinstance(module, TABLES) and (module.sparse or module.max_norm):
            unshardable.update(map(id, module.parameters()))
    named = ((name, p) for name, p in root.named_parameters() if can_shard(p) and id(p) not in unshardable)
    return {name: p for name, p in named if p.is_floating_point() or p.is_complex() or four_bit.is_weight(p)}


def _cut_alike(copy: nn.Module, originals: dict[str, Any]) -> None:
    for name, twin in _by_name(copy).items():
        original = originals.get(name)
        if original is not None and can_shard(twin) and twin.shape == original.shape:
            label, gathers_output = getattr(original, "label", name), getattr(original, "gathers_output", False)
            reshard_with_copies(twin, sharding_of(original), label, gathers_output)


class Sharder:
    """Applies plans to a module. The methods are collective over `agreeing`, the ranks that follow the same plan."""

    def __init__(
        self, module: nn.Module, mesh: Mesh, agreeing: Group, device: torch.device, *, min_size: int | None = None
    ) -> None:
        """The module will run on `device`.

        With `min_size`, the weights that have so many elements are sharded over all ranks that would share them.
        """
        self._module, self._mesh, self._agreeing, self._min_size = module, mesh, agreeing, min_size
        self._device = device
        live = () if (context := find_context(mesh.model)) is None else context.live
        self._older = weakref.WeakValueDictionary({id(each): each for each in live})  # left over from other runs
        self._holders: dict[int, int] = {}  # how many tensors shared each parameter's memory when it was last sharded
        self._copies: list[nn.Module] = []

    def _targets(self, plan: Plan) -> dict[str, _Target]:
        """Returns the target of each parameter to be sharded.

        Layers whose shape has changed since planning are left out.
        """
        named = {name: p for name, p in self._module.named_parameters() if not nn.parameter.is_lazy(p)}
        shapes, targets = {name: four_bit.shape_of(p) for name, p in named.items()}, {}
        for name, (axis, cut, choice) in plan.cuts().items():
            layer = choice.layer
            if shapes.get(layer.weight) != layer.shape or shapes.get(name) not in (layer.shape, (cut.size,)):
                continue
            if four_bit.is_weight(named[name]):  # It is stored as one column of packed weights.
                if (packed := four_bit.packed_cut(named[name], axis, cut)) is None:
                    continue
                axis, cut = 0, packed
            targets[name] = _Target(Shard(self._mesh.model, axis, cut), layer.name, not choice.paired)
        if self._min_size is None:
            return targets
        for name, parameter in _fsdp_shardable(self._module).items():
            if math.prod(shapes[name]) >= max(self._min_size, 1):
                target, shape = targets.get(name, _Target(None, layer_name(name))), four_bit.stored_shape(parameter)
                # The rules gather such a weight for a split input.
                if plan.context is not None and target.sharding is None:
                    target = _Target(first_long_axis(shape, self._mesh.model), target.label, gathers_output=True)
                if self._mesh.data.size > 1:
                    target = target._replace(sharding=fsdp_placement(target.sharding, shape, self._mesh))
                targets[name] = target
        return targets

    def quantise(self, plan: Plan, layers: Mapping[str, Any]) -> None:
        """Quantises 4-bit layers and shards them, one at a time."""
        targets, names = self._targets(plan), {id(p): name for name, p in self._module.named_parameters()}
        for name, layer in sorted(layers.items()):
            four_bit.quantise(layer, name, self._device, self._mesh.world)
            if (target := targets.get(names[id(layer.weight)])) is not None:
                reshard_with_copies(layer.weight, *target)

    def give_values(self, plan: Plan, loaded_later: Collection[str]) -> list[str]:
        """Initialises the meta tensors as shards. Returns the names of those that are left to be `loaded_later`."""
        module = self._module
        shardings = {name: target.sharding for name, target in self._targets(plan).items() if target.sharding}
        return materialise.give_values(module, shardings, pending_weights(module), loaded_later, self._mesh.world)

    def apply(self, plan: Plan, optimizers: Sequence[Optimizer]) -> None:
        """Reshards the parameters one at a time, each with its gradient and its optimizer state."""
        planned, parameters = self._targets(plan), _by_name(self._module)
        targets = {name: planned.get(name, _Target(None, name)) for name in parameters}
        moving = {name: p for name, p in parameters.items() if sharding_of(p) != targets[name].sharding}
        pinned = aliases.newly_shared(moving, self._holders, self._agreeing)
        if pinned:
            rank_zero_warn(
                f"{len(pinned)} weights, such as {min(pinned)}, keep their first cut and not the plan's, since a view "
                "of them or their gradient is kept somewhere. That costs only speed. Keep a `.clone()` instead, if "
                "that serves."
            )
        shared = self._shared_with_user({name: p for name, p in moving.items() if name not in pinned})
        tables = sparse_tables(self._module)
        for name, parameter in parameters.items():
            if name in pinned:
                continue
            memory = parameter.data if name in shared else None
            if name in planned or isinstance(parameter, ShardedTensor):
                reshard_with_copies(parameter, *targets[name])
            if memory is not None and isinstance(parameter, ShardedParameter):
                aliases.keep_as_mirror(parameter, memory, shared[name])
            if (
                id(parameter) in tables
                and isinstance(parameter, ShardedTensor)
                and not parameter.context.splits_samples
            ):
                sparse.allow(parameter)
            if name in moving:
                for optimizer in optimizers:
                    follow_parameter(optimizer, parameter)
            if can_shard(parameter) and (name in moving or id(parameter) not in self._holders):
                self._holders[id(parameter)] = aliases.holders(parameter)
        for each in self._copies:
            _cut_alike(each, parameters)
        show_cuts(self._module)
        recheck_parameters(self._module)
        heap.release()

    def _shared_with_user(self, moving: dict[str, nn.Parameter]) -> dict[str, int]:
        """Finds the weights whose memory the user also holds.

        Those that move to another device lose that on one device too.
        """
        ordinary = {name: p for name, p in moving.items() if type(p) is nn.Parameter and p.device == self._device}
        if self._mesh.is_fake:
            return {}
        shared = aliases.held_elsewhere(ordinary, self._module, self._agreeing, self._device)
        if shared:
            rank_zero_warn(
                f"{len(shared)} weights, such as {min(shared)}, share their memory with something from before the run: "
                "a `state_dict()`, `.data`, a view, an array, or the graph of a forward pass. So that it follows the "
                "training, every rank keeps full copies beside its shards, and gathers them after each update. "
                "To save that memory and time, delete it before the Trainer call, or keep a `.clone()` instead. A "
                "weight that was made from an array or a buffer must itself be made from a `.clone()`."
            )
        return shared

    def add_copy(self, copy: nn.Module) -> None:
        """Shards a deep copy of the module as the module is sharded, now and under later plans."""
        self._copies.append(copy)
        _cut_alike(copy, _by_name(self._module))
        heap.release()

    def rejoin(self, optimizers: Sequence[Optimizer]) -> None:
        """Unshards the parameters that were assigned an ordinary tensor, so that they share its memory as on one
        device.
        """
        for parameter in aliases.rejoin(_by_name(self._module).values(), self._mesh.model):
            self._holders[id(parameter)] = 0
            for optimizer in optimizers:
                follow_parameter(optimizer, parameter)
            show_cuts(self._module)

    def _owned(self, optimizers: Sequence[Optimizer]) -> list[torch.Tensor]:
        owned: list[torch.Tensor] = [p for each in (self._module, *self._copies) for p in _by_name(each).values()]
        for optimizer in optimizers:
            states, parameters = getattr(optimizer, "state", {}), parameters_of(optimizer)
            places = {id(parameter): place for place, parameter in enumerate(parameters)}
            owned += tensors_in([states[key] for key in sorted(states, key=lambda key: places.get(id(key), -1))])
        return owned

    def hosts_have_room(self, optimizers: Sequence[Optimizer]) -> bool:
        """Returns whether each host can hold a full module and optimizer state for each of its ranks.

        It warns if not.
        """
        lack = lack_of_room(self._owned(optimizers), self._mesh.world)
        if lack is not None:
            rank_zero_warn(
                f"The module stays sharded: full copies for all ranks of a host would take {lack[0] / 1e9:.3g} GB "
                f"more, and {lack[1] / 1e9:.3g} GB are free. From here on use it on all ranks, or save it with "
                "`trainer.save_checkpoint` or `lightning_mp.save_weights`. keep_sharded=False gathers it anyway."
            )
        return lack is None

    def unshard(self, optimizers: Sequence[Optimizer], take_own: Callable[[list], None]) -> None:
        unshard(self._owned(optimizers), self._mesh.model, set(self._older), take_own)
        show_cuts(self._module)
        recheck_parameters(self._module)
