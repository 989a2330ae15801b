"""Compares the meshes for a module."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from lightning_mp._compat.trainer.internals import precision_name
from lightning_mp.advice.advice import Advice
from lightning_mp.advice.dry_run import DryRuns
from lightning_mp.advice.estimate import Estimate, estimate, sort_key
from lightning_mp.advice.isolated import isolated
from lightning_mp.advice.machine import Machine
from lightning_mp.advice.measure import measure_here
from lightning_mp.advice.memory_options import with_options_that_fit
from lightning_mp.advice.mesh_shape import MeshShape, all_meshes
from lightning_mp.run.config import Config, count


def advise(
    module: nn.Module,
    batch: Any,
    devices: int,
    *,
    link: str | Mapping[str, float] | None = None,
    precision: str | int = "32-true",
    plan: Mapping[str, str] | str | os.PathLike | None = None,
    min_shard_size: int | None = None,
    shared_memory: bool = True,
    shard_optimizer: bool = False,
    shard_weights: bool = False,
    sequence_parallel: bool = False,
    activation_checkpointing: bool | str | Sequence[str] = False,
) -> Advice:
    """Predicts traffic, memory and step time on every mesh of `devices`. It trains nothing and leaves `module` as is.

    If no mesh fits, it also finds the options with which each would.

    Args:
        module: A LightningModule or any other module. It may be on the meta device.
        batch: One global batch, as `training_step` or `forward` takes it. Only its shapes matter.
        devices: The total number of devices on all nodes.
        link: "pcie", "nvlink", "infiniband", "ethernet", or all the figures of such a link. By default this machine
            is measured.
        precision: The Trainer's argument of that name.
        plan, min_shard_size, shared_memory, shard_optimizer, shard_weights, sequence_parallel,
            activation_checkpointing: The strategy's arguments of those names.
    """
    options = {
        "plan": plan,
        "min_shard_size": min_shard_size,
        "shared_memory": shared_memory,
        "shard_optimizer": shard_optimizer,
        "shard_weights": shard_weights,
        "sequence_parallel": sequence_parallel,
        "activation_checkpointing": activation_checkpointing,
    }
    config, usual = Config.read(options), Config.read({})
    given = {name: value for name, value in options.items() if getattr(config, name) != getattr(usual, name)}
    devices, known = count("devices", devices), None if link is None else Machine.of(link)
    dry_runs = DryRuns(module, batch, config, precision_name(precision))
    layouts = all_meshes(devices)
    advice = compare(dry_runs, layouts, lambda: known or measure_here(devices, config.shared_memory), is_global=True)
    return replace(advice, _given=given | {"precision": dry_runs.precision})


def compare(dry_runs: DryRuns, layouts: Sequence[MeshShape], measure: Callable[[], Machine], is_global: bool) -> Advice:
    """Estimates each mesh. With `is_global` the replicas split the batch; otherwise each gets a batch of that size."""
    estimates, machine, notes = isolated(partial(_estimates, dry_runs, layouts, is_global), measure)
    return Advice(estimates, machine, notes, dry_runs)


def _estimates(
    dry_runs: DryRuns, layouts: Sequence[MeshShape], is_global: bool, machine: Machine
) -> tuple[list[Estimate], Machine, list[str]]:
    predict = partial(estimate, dry_runs, machine)
    estimates: list[Estimate] = []
    for layout in layouts:
        samples, left = divmod(dry_runs.batch_size, layout.parts if is_global else 1)
        # A tensor-parallel group that spans nodes is tried only while each larger size is the best so far.
        last_is_best = bool(estimates) and min(estimates, key=sort_key) is estimates[-1]
        gaining = not estimates or (last_is_best and layout.is_wider_than(estimates[-1].layout))
        is_tried = not left and (layout.model_size <= machine.node_size or gaining)
        if is_tried and (not layout.context_parallel or dry_runs.splits_a_sample(layout, samples, machine)):
            estimates.append(predict(layout, samples))
    if not estimates:
        raise ValueError(f"No mesh divides a batch of {dry_runs.batch_size}. Use a multiple of the number of devices.")
    if not any(each.fits for each in estimates):
        for plain in list(estimates):
            with_options = partial(predict, plain.layout, plain.global_batch_size // plain.layout.parts)
            if (
                found := with_options_that_fit(plain, dry_runs.config, machine.usable_memory, with_options)
            ).memory < plain.memory:
                estimates.append(found)
    return estimates, machine, list(dry_runs.notes.values())
