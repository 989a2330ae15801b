"""Keeps what the user's step does in the cost model's dry runs, such as writing a file, inside a fork."""

import math
from collections.abc import Callable
from typing import TypeVar

import torch

from lightning_mp._compat.notices import rank_zero_warn
from lightning_mp._compat.torch_patches import disarm_fork
from lightning_mp.advice.machine import Machine
from lightning_mp.plan.isolation import Reply, Unfinished, run_isolated

Result = TypeVar("Result")
_PROBE_SECONDS = 60.0


def isolated(function: Callable[[Machine], Result], measure: Callable[[], Machine]) -> Result:
    """`function(measure())`, with the function in an isolated fork, or with a warning if there can be none.

    The fork comes first: measuring runs backward passes, after which torch refuses them in a fork if there are GPUs.
    """

    def in_fork(reply: Reply, machine: Machine) -> None:
        torch.set_num_threads(1)  # the pool's threads have stayed in the parent
        try:
            with disarm_fork():
                reply(function(machine))
        except ValueError as error:
            reply(ValueError(str(error)))

    try:
        run_isolated(_run_a_backward_pass, _PROBE_SECONDS)
    except Unfinished as error:
        rank_zero_warn(
            f"The dry runs that compare the meshes cannot be isolated: {str(error).rstrip('.')}. They call your step "
            "in this process, on a copy of the module, so what else it does, such as writing a file, takes effect."
        )
        return function(measure())
    try:
        result = run_isolated(in_fork, math.inf, measure)
    except Unfinished as error:
        raise ValueError(f"A dry run of the step did not finish: {str(error).rstrip('.')}.") from None
    if isinstance(result, ValueError):
        raise result
    return result


def _run_a_backward_pass(reply: Reply) -> None:
    with torch.inference_mode(False), torch.enable_grad():
        torch.ones((), device="meta", requires_grad=True).clone().backward()
    reply(None)
