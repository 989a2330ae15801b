"""Runs the cost model in a dry run's fork, or in this process with a warning where a fork cannot run it."""

import math
import warnings
from collections.abc import Callable
from typing import TypeVar

import torch
from lightning.pytorch.utilities.seed import isolate_rng

from lightning_mp._compat.notices import rank_zero_warn
from lightning_mp.advice.machine import Machine
from lightning_mp.plan.dry_run import dry_run
from lightning_mp.plan.isolation import Reply, Unfinished

Result = TypeVar("Result")
_PROBE_SECONDS = 60.0


def isolated(function: Callable[[Machine], Result], measure: Callable[[], Machine]) -> Result:
    """Returns `function(measure())`. The function runs in the fork, and `measure` in this process.

    The fork starts first. Measuring runs backward passes, after which torch rejects them in a fork if there are GPUs.
    """

    def run(machine: Machine) -> Result:
        with warnings.catch_warnings(action="ignore"), torch.inference_mode(False), torch.enable_grad():
            return function(machine)

    def in_fork(reply: Reply, machine: Machine) -> None:
        try:
            reply(run(machine))
        except ValueError as error:
            reply(ValueError(str(error)))

    try:
        dry_run(_run_a_backward_pass, _PROBE_SECONDS)
    except Unfinished as error:
        rank_zero_warn(
            f"The dry runs that compare the meshes cannot be isolated: {str(error).rstrip('.')}. They call your step "
            "in this process, on a copy of the module, so what else it does, such as writing a file, takes effect."
        )
        machine = measure()
        with isolate_rng(include_cuda=False):
            return run(machine)
    try:
        result = dry_run(in_fork, math.inf, measure)
    except Unfinished as error:
        raise ValueError(f"A dry run of the step did not finish: {str(error).rstrip('.')}.") from None
    if isinstance(result, ValueError):
        raise result
    return result


def _run_a_backward_pass(reply: Reply) -> None:
    with torch.inference_mode(False), torch.enable_grad():
        torch.ones((), device="meta", requires_grad=True).clone().backward()
    reply(None)
