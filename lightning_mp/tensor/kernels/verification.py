"""Checks a kernel's declaration: the call on shards must give the shards of the full call, gradients included."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_mp._compat.autograd import in_backward_pass
from lightning_mp._compat.dispatch import in_fake_mode, unobserved
from lightning_mp._compat.notices import rank_zero_warn
from lightning_mp.comm.group import Group
from lightning_mp.tensor.containers import tensors_in
from lightning_mp.tensor.context import Context
from lightning_mp.tensor.descriptions import Call
from lightning_mp.tensor.fallback import name_of
from lightning_mp.tensor.local_call import InputPlacement
from lightning_mp.tensor.placement import Copied, Replicate, Shard
from lightning_mp.tensor.products import autocast_dtype
from lightning_mp.tensor.redistribute import summed, tracked
from lightning_mp.tensor.sharded import full_tensor, sharding_of

# Relative errors. Kernels often compute in a coarser dtype than their operands have, or in TF32.
_TOLERANCES = {torch.float64: 1e-5, torch.float32: 2e-3}
_TOLERANCE_OF_HALVES = 3e-2
_LARGEST_MODE = 8  # Whole numbers up to this may be an axis or a choice.


class Verdict(Enum):
    SHARDS = auto()
    DRAWS = auto()  # The kernel draws random numbers, so nothing could be compared.
    GATHER = auto()


class Trial(NamedTuple):
    """A call, and the placements that its declaration gives to its operands and results."""

    call: Call
    operands: Sequence[Tensor]
    inputs: Sequence[InputPlacement]
    outputs: Sequence[Shard | Replicate]

    def key(self) -> tuple:
        """Calls with one key share a verdict."""
        options = _option((torch.is_grad_enabled(), *self.call.args, *self.call.kwargs.values()))
        operands = [
            (getattr(placement, "axis", None), sharding_of(each) == placement, each.ndim, tracked(each))
            for each, placement in zip(self.operands, self.inputs)
        ]
        return self.call.func, options, *operands


def _option(value: Any) -> Any:
    """Keeps what may select a kernel's behaviour. A rate or a length may differ in each call, so it counts as set."""
    if isinstance(value, (list, tuple)):
        return tuple(map(_option, value))
    if isinstance(value, float) or (isinstance(value, int) and value > _LARGEST_MODE):
        return "set" if value else 0
    return value if isinstance(value, (int, str, Enum, torch.dtype)) else value is None


class _Outcome(NamedTuple):
    results: list[Tensor]
    gradients: list[Tensor | None]
    edited: list[bool]  # for each operand, whether the forward pass has changed it
    has_other_weights: bool  # whether the results depend on a trained tensor that is not an operand


def verdict_on(trial: Trial, context: Context, is_users: bool) -> Verdict:
    """Collective at a kernel's first call. Operands that are all zeros prove nothing, so calls 2, 4, ... follow."""
    if any(each.is_meta for each in trial.operands):
        return Verdict.SHARDS
    verdict, calls = context.verdicts.get(key := trial.key(), (Verdict.GATHER, 1))
    if calls and not in_fake_mode() and not in_backward_pass():
        is_final = False
        if calls.bit_count() == 1:
            with _outside_the_step():
                verdict, is_final = _judge(trial, is_users)
        context.verdicts[key] = verdict, 0 if is_final else calls + 1
    return verdict


@contextmanager
def _outside_the_step() -> Iterator[None]:
    """Hides the trial from tracing and from activation checkpointing."""
    with unobserved(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        yield


def _judge(trial: Trial, is_users: bool) -> tuple[Verdict, bool]:
    """Returns the verdict, and whether it is final."""
    name, group = name_of(trial.call.func), trial.outputs[0].group
    tag = f"checking the rule of {name}"
    values = [
        _uneven(full_tensor(each.detach(), tag), placement) for each, placement in zip(trial.operands, trial.inputs)
    ]
    device = values[0].device
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        state = _random_state(device)
        want = _run(trial, values, None)
        if not all(map(torch.equal, state, _random_state(device))):
            return Verdict.DRAWS, True
        if want.has_other_weights:  # Each rank would get only a part of their gradients.
            return Verdict.GATHER, True
        problem = _find_problem(trial, values, want, group, tag)
    if problem and is_users:
        group.health.fail(
            f"The rule that `register_rule` was given for {name} is false: on shards, {problem}. Name in `split` only "
            "axes along which it is independent. An argument such as a number of heads is not changed for a shard.",
            has_call_site=True,
        )
    if problem:
        rank_zero_warn(f"This version of {name} gets gathered tensors, since on shards {problem}.")
    placements = [sharding_of(each) or Replicate(group) for each in trial.operands]
    edits_a_copy = any(
        is_edited and has != needs for is_edited, has, needs in zip(want.edited, placements, trial.inputs)
    )
    is_useless, has_zeros = group.any([edits_a_copy, not all(v.any() for v in values if v.is_floating_point())], tag)
    return (Verdict.GATHER, True) if problem or is_useless else (Verdict.SHARDS, not has_zeros)


def _random_state(device: torch.device) -> list[Tensor]:
    of_device = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *of_device]


def _own(full: Tensor, placement: InputPlacement) -> Tensor:
    return placement.take(full) if isinstance(placement, Shard) else full


def _uneven(value: Tensor, placement: InputPlacement) -> Tensor:
    """Halves every other rank's shard. Otherwise a shard's mean or norm would be too close to the full tensor's."""
    if not isinstance(placement, Shard) or not value.is_floating_point():
        return value
    factors = torch.from_numpy(0.5 ** (placement.cut.owners % 2)).to(value.device, value.dtype)
    return value * factors.view(-1, *[1] * (value.ndim - 1 - placement.axis))


def _run(trial: Trial, values: Sequence[Tensor], full_results: Sequence[Tensor] | None) -> _Outcome:
    """Runs the kernel on copies, since it may overwrite its operands. With `full_results`, `values` are shards."""
    leaves = [value.detach().requires_grad_(tracked(each)) for value, each in zip(values, trial.operands)]
    copies = [each.clone() for each in leaves]
    results = tensors_in(trial.call.on(copies))
    kept = [each.detach().clone() for each in results]
    edited = [not torch.equal(copy.nan_to_num(), value.nan_to_num()) for copy, value in zip(copies, values)]
    noise = torch.Generator().manual_seed(0)
    seeds = [torch.randn(each.shape, generator=noise, device="cpu").to(each) for each in full_results or results]
    if full_results is not None:
        seeds = [_own(seed, output).contiguous() for seed, output in zip(seeds, trial.outputs)]
        if [each.shape for each in results] != [each.shape for each in seeds] or len(results) < len(full_results):
            raise ValueError("Its results have other shapes than the signature gives.")
    roots = [(result, seed) for result, seed in zip(results, seeds) if result.requires_grad]
    wanted = [each for each in leaves if each.requires_grad]
    gradients: Any = iter(())
    has_other_weights = not _leaves_behind(results) <= set(map(id, leaves))
    if roots and wanted and not has_other_weights:
        outputs, grads = zip(*roots)
        gradients = iter(torch.autograd.grad(outputs, wanted, grads, allow_unused=True))
    found = [next(gradients, None) if each.requires_grad else None for each in leaves]
    return _Outcome(kept, found, edited, has_other_weights)


def _leaves_behind(results: Sequence[Tensor]) -> set[int]:
    """Returns the ids of the leaves that a backward pass from `results` would reach."""
    seen: set[Any] = {None}
    waiting: list[Any] = [each.grad_fn for each in results]
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


def _find_problem(trial: Trial, values: Sequence[Tensor], want: _Outcome, group: Group, tag: str) -> str | None:
    """Runs the kernel on shards. Returns the same description of a difference on all ranks, or None."""

    def agreed(problem: str | None) -> str | None:
        return next(filter(None, group.distinct(problem, tag).values()), None)

    problem = None
    try:
        got = _run(trial, list(map(_own, values, trial.inputs)), want.results)
    except Exception as error:
        problem = f"it raises {error!r}"
    if problem := agreed(problem):
        return problem
    dtypes = {each.dtype for each in (*values, *want.results) if each.is_floating_point()}
    tolerance = max((_TOLERANCES.get(each, _TOLERANCE_OF_HALVES) for each in dtypes), default=0.0)
    tolerance = tolerance if autocast_dtype(values[0]) is None else _TOLERANCE_OF_HALVES
    pairs: list[Any] = [
        (f"result {n}", *each) for n, each in enumerate(zip(got.results, want.results, trial.outputs), 1)
    ]
    for number, (mine, full, placement) in enumerate(zip(got.gradients, want.gradients, trial.inputs), 1):
        if full is not None:
            mine = torch.zeros_like(_own(full, placement)) if mine is None else mine
            mine = summed(mine, group, tag) if isinstance(placement, Copied) else mine
            pairs.append((f"the gradient of tensor {number}", mine, full, placement))
    errors = ((what, _error(mine, _own(full, placement))) for what, mine, full, placement in pairs)
    return agreed(next((f"{what} is off by {error:.2%}" for what, error in errors if error > tolerance), None))


def _error(got: Tensor, want: Tensor) -> float:
    """Returns the relative error over the finite elements. A result may be infinite, as a masked row's logsumexp is."""
    finite = want.isfinite()
    got, want = (
        each.masked_fill(~finite, 0).to(torch.promote_types(each.dtype, torch.float32)) for each in (got, want)
    )
    error, size = torch.stack([(got - want).norm(), want.norm()]).tolist()
    return error / max(size, 1e-12) if math.isfinite(error) else math.inf
