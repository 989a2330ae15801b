"""Chooses the ranks over which a value is reduced or gathered, so that each sample counts once.

The ranks of a replica usually have copies of one value, and then one rank of each replica takes part. After a loop of
the user's that has given each process other samples, all ranks must. The values themselves show which it is.
"""

from collections.abc import Iterable, Sequence
from functools import partial

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_mp._compat.patches import Patches
from lightning_mp._compat.trainer import logged
from lightning_mp.comm.group import Group
from lightning_mp.comm.mesh import Mesh
from lightning_mp.comm.roll_call import Turn
from lightning_mp.integrations.metrics import counting_once
from lightning_mp.integrations.trainer.habits import Habits, Hook

_ROUNDING, _ROUNDING_ON_GPUS = 1e-5, 1e-3  # relative to a tensor's largest element


class Counting:
    """`replicas` has the ranks that get different batches from the Trainer."""

    def __init__(self, habits: Habits, mesh: Mesh, replicas: Group) -> None:
        self.habits, self._mesh, self.replicas = habits, mesh, replicas
        self._has_copies = replicas.size < mesh.world.size

    def watch(self, patches: Patches, trainer: Trainer) -> None:
        """Make torchmetrics and `self.log` count so, until `patches` end."""
        holders = [trainer.lightning_module, getattr(trainer, "datamodule", None), *trainer.callbacks]  # type: ignore[attr-defined]
        patches.enter(counting_once(self.ranks_for, holders, self._ranks_after_the_run if self._has_copies else None))
        if self._has_copies:
            logged.keep_origins(patches, trainer, self.habits.origin, self.habits.back_in)
        if self.replicas.size == 1:
            logged.advise_sync_dist_if(patches, trainer, lambda: self.habits.hook.has_own_sampler)

    def ranks_for(self, tensors: Iterable[Tensor], tag: str) -> Group:
        """Collective, unless the values are known to be copies or only some ranks of the replica ask."""
        mesh, origin = self._mesh, self.habits.origin()
        if origin is None or not self._has_copies or mesh.health.broken:
            return self.replicas
        if (gate := self.habits.gate()) and (gate.is_together or gate.is_in_module_call):
            return self.replicas
        compare = partial(self._are_own, list(tensors), origin, tag)
        if gate and not origin.has_own_sampler:  # code on one rank may compute a metric, as on one device
            are_own = gate.run(lambda: compare() if gate.is_together else None, tag, (), Turn.EDIT)
        else:
            are_own = compare()
        if are_own is None or not mesh.data.any([are_own], tag)[0]:
            return self.replicas
        if origin.got_replicas_at and not origin.has_own_sampler:
            raise ValueError(
                f"The ranks of one replica have different values for {tag}, though {origin.got_replicas_at} has been "
                "given the number of replicas as the world size. Pair it with `trainer.strategy.data_parallel_rank`, "
                "not with the global rank."
            )
        return mesh.world

    def _ranks_after_the_run(self, tensors: Iterable[Tensor], tag: str) -> Group:
        """For a metric. One rank may compute it alone then, so it is compared only if there is cause."""
        return self.ranks_for(tensors, tag) if self.habits.has_had_own_sampler else self.replicas

    def _are_own(self, tensors: Sequence[Tensor], origin: Hook, tag: str) -> bool:
        replica = self._mesh.model
        mine = (
            origin.has_own_sampler or origin.has_run_alone,
            [(tuple(each.shape), str(each.dtype)) for each in tensors],
        )
        have_own, layouts = zip(*replica.gather_objects(mine, tag))
        if any(layout != layouts[0] for layout in layouts):
            return True
        differs = False
        for tensor in tensors:
            if tensor.numel():
                replica.broadcast(first := tensor.detach().clone(), 0, tag)
                differs |= _differ(tensor.detach(), first, self._tolerance(tensor.dtype, all(have_own)))
        # Loops over equally many samples have equal counts, which are no copies.
        are_counts = all(have_own) and all(each.numel() == 1 and _is_whole(each.item()) for each in tensors)
        return replica.any([differs or are_counts], tag)[0]

    def _tolerance(self, dtype: torch.dtype, have_own_samples: bool) -> float:
        is_exact = have_own_samples or self._mesh.is_deterministic
        if not (dtype.is_floating_point or dtype.is_complex):
            return 0.0 if is_exact else _ROUNDING_ON_GPUS
        return _ROUNDING if is_exact else max(_ROUNDING_ON_GPUS, 2 * torch.finfo(dtype).eps)


def _differ(values: Tensor, first: Tensor, tolerance: float) -> bool:
    if torch.equal(values, first):
        return False
    if tolerance == 0:
        return True
    if not values.is_complex():
        values, first = values.float(), first.float()
    scale = first.abs().nan_to_num(0, 0).max().item()
    return not torch.allclose(values, first, rtol=0, atol=tolerance * scale, equal_nan=True)


def _is_whole(number: complex) -> bool:
    return not isinstance(number, complex) and number % 1 == 0
