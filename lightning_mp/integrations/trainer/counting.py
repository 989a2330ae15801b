"""Chooses the ranks over which a value is reduced or gathered, so that each sample counts once.

The ranks of a replica usually have copies of one value, and then one rank of each replica takes part. After a loop of
the user's that has given each process different samples, all ranks must take part. Values that differ show this, and so
does the hook in which a metric was updated. Equal integers can be copies or each rank's own count, so they are treated
as the hook's previous value was.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lightning_mp._compat.metrics import on_updates
from lightning_mp._compat.patches import Patches
from lightning_mp._compat.trainer import logged
from lightning_mp.comm.group import Group
from lightning_mp.comm.mesh import Mesh
from lightning_mp.integrations.metrics import counting_once
from lightning_mp.integrations.trainer.habits import Habits
from lightning_mp.integrations.trainer.running_hook import Hook
from lightning_mp.tensor.mode import Turn

_ROUNDING, _ROUNDING_ON_GPUS = 1e-5, 1e-3  # Both are relative to a tensor's largest element.
_with_own_samples = WeakIdKeyDictionary()  # These metrics were updated in a loop over a sampler for all processes.


class Counting:
    """Chooses between `replicas`, whose ranks get different batches from the Trainer, and all ranks."""

    def __init__(self, habits: Habits, mesh: Mesh, replicas: Group) -> None:
        self.habits, self._mesh, self.replicas = habits, mesh, replicas
        self._has_copies = replicas.size < mesh.world.size

    def watch(self, patches: Patches, trainer: Trainer) -> None:
        """Makes torchmetrics and `self.log` count each sample once, until `patches` end."""
        holders = [trainer.lightning_module, getattr(trainer, "datamodule", None), *trainer.callbacks]  # type: ignore[attr-defined]
        after_the_run = self._ranks_after_the_run if self._has_copies else None
        patches.enter(counting_once(self._ranks_for_metric, holders, after_the_run))
        if self._has_copies:
            logged.keep_origins(patches, trainer, self.habits.origin, self.habits.back_in)
            on_updates(patches, self._note_update)
        if self.replicas.size == 1:
            logged.advise_sync_dist_if(patches, trainer, lambda: self.habits.hook.has_own_sampler)

    def _note_update(self, metric: Any, is_reset: bool) -> None:
        if is_reset:
            _with_own_samples.pop(metric, None)
        elif self.habits.hook.has_own_sampler:
            _with_own_samples[metric] = None

    def _ranks_for_metric(self, metric: Any, states: Iterable[Tensor], tag: str) -> Group:
        return self._mesh.world if metric in _with_own_samples else self.ranks_for(states, tag)

    def _ranks_after_the_run(self, metric: Any, states: Iterable[Tensor], tag: str) -> Group:
        """Compares the values only if they may differ, since after a run one rank may compute a metric solo."""
        return self._ranks_for_metric(metric, states, tag) if self.habits.has_had_own_sampler else self.replicas

    def ranks_for(self, tensors: Iterable[Tensor], tag: str, counts_copies: bool = False) -> Group:
        """Returns the group over which to combine the tensors.

        It is collective, unless the values are known to be copies or only some ranks of the replica ask.
        `counts_copies` says that copies would change the result, as they change a sum and not a mean.
        """
        mesh, origin = self._mesh, self.habits.origin()
        if origin is None or not self._has_copies or mesh.health.broken:
            return self.replicas
        if (gate := self.habits.gate()) and (gate.in_lockstep or gate.in_module_call):
            return self.replicas
        compare = partial(self._compare, list(tensors), origin, tag)
        if gate and not origin.has_own_sampler:  # One rank may compute a metric solo, as on one device.
            found = gate.decide(lambda: compare() if gate.in_lockstep else None, tag, (), Turn.EDIT)
        else:
            found = compare()
        if found is None:
            return self.replicas
        differ, are_fractions, has_own_loop = mesh.data.any(found, tag)
        if differ and origin.got_replicas_at and not origin.has_own_sampler:
            raise ValueError(
                f"The ranks of one replica have different values for {tag}, though {origin.got_replicas_at} has been "
                "given the number of replicas as the world size. Pair it with `trainer.strategy.data_parallel_rank`, "
                "not with the global rank."
            )
        if counts_copies:
            differ = _is_own_value(origin.verdicts, differ, are_fractions, has_own_loop, tag)
        return mesh.world if differ else self.replicas

    def are_copies(self, tensors: Sequence[Tensor], tag: str) -> bool:
        """Collective. Returns whether, in every replica, all ranks have the same values."""
        return not self._mesh.data.any(self._compare(tensors, self.habits.hook, tag), tag)[0]

    def _compare(self, tensors: Sequence[Tensor], origin: Hook, tag: str) -> list[bool]:
        """Returns whether the replica's values differ, whether they have fractions, and whether all ran own loops."""
        replica, layout = self._mesh.model, [(tuple(each.shape), str(each.dtype)) for each in tensors]
        have_own, layouts = zip(*replica.gather_objects((origin.has_own_sampler or origin.has_run_solo, layout), tag))
        differs, has_fractions = any(each != layout for each in layouts), False
        for tensor in [] if differs else filter(Tensor.numel, tensors):
            replica.broadcast(first := tensor.detach().clone(), 0, tag)
            differs |= _differ(tensor.detach(), first, self._tolerance(tensor.dtype, all(have_own)))
            has_fractions |= first.is_complex() or (first.is_floating_point() and bool(first.frac().any()))
        return replica.any([differs, has_fractions, all(have_own)], tag)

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


def _is_own_value(verdicts: dict[bool, str], differ: bool, are_fractions: bool, has_own_loop: bool, tag: str) -> bool:
    """Returns whether a value is each process's own. A count must go over the same ranks as the sum that it divides.

    `verdicts` holds the hook's last verdict before its own loop, and the last one after it. Each is "own", "copies", or
    "assumed" for integers that were taken for copies.
    """
    if differ and verdicts.get(has_own_loop) == "assumed":
        raise ValueError(
            f"The ranks of one replica have different values for {tag}, so an earlier one that was equal on all of "
            "them, and was counted once, may have been each process's own count. Gather the values that differ "
            "first, or split the loop's data by `trainer.strategy.data_parallel_rank` and `data_parallel_size`."
        )
    if differ or are_fractions:
        verdicts[has_own_loop] = "own" if differ else "copies"
    return verdicts.setdefault(has_own_loop, "own" if has_own_loop else "assumed") == "own"
