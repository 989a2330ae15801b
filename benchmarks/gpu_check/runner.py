"""Runs the steps within their time limits, judges them, and carries on whatever becomes of one."""

import importlib.util
import math
import tempfile
import time
from collections.abc import Sequence
from itertools import count
from pathlib import Path

import torch
from torch import Tensor

from gpu_check.lab import are_gpus
from gpu_check.launch import SHARING, Launch, Outcome
from gpu_check.report import Report, Row
from gpu_check.steps import ALONE, Grid, Step

START_SECONDS = 45.0  # added to a step's limit if its processes must first import torch and connect
_CPU_RUNS_LESS = 5  # by this factor, in the steps that reserve time


def count_cards(cpu: bool) -> int:
    if not cpu and not torch.cuda.device_count():
        raise RuntimeError("torch sees no GPU. With --cpu the check runs without one.")
    return 0 if cpu else torch.cuda.device_count()


def run(jobs: Sequence[tuple[Step, Grid]], cards: int, report: Report, deadline: float) -> None:
    report.facts.update(_facts(cards, max(grid.ranks for _, grid in jobs)))
    with tempfile.TemporaryDirectory(prefix="lightning_mp_check_", ignore_cleanup_errors=True) as folder:
        runner = _Runner(cards, Path(folder))
        try:
            for place, (step, grid) in enumerate(jobs):
                report.begin(f"{step.name} {grid}")
                start = time.monotonic()
                reserved = sum(later.reserved for later, _ in jobs[place + 1 :])
                outcome = runner.attempt(
                    step, grid, deadline - (reserved if are_gpus(cards) else reserved / _CPU_RUNS_LESS)
                )
                row = Row(step.name, str(grid), outcome.verdict, time.monotonic() - start)
                row.result, row.details = outcome.summary, outcome.details
                report.add(row, step.tolerance.reason if step.tolerance else step.note)
        finally:
            runner.end(*runner.launches)


def _facts(cards: int, ranks: int) -> dict[str, str]:
    if not cards:
        return {"ranks": 'on the CPU, with the backend "cpu:gloo", which takes the branches that NCCL takes'}
    if not are_gpus(cards):
        return {"ranks": "on the stand-in CUDA device of the tests, so the times mean nothing"}
    has_nccl = torch.distributed.is_nccl_available()
    nccl = ".".join(map(str, torch.cuda.nccl.version())) if has_nccl else "missing"
    sharing = ", ".join(f"`{name}={value}`" for name, value in SHARING.items())
    where = "one a card" if cards >= ranks else f"where there are more than the {cards} card(s), they share: {sharing}"
    return {"libraries": f"CUDA {torch.version.cuda}, NCCL {nccl}", "ranks": where}


class _Runner:
    def __init__(self, cards: int, folder: Path) -> None:
        self._cards, self._folder, self._numbers = cards, folder, count()
        self.launches: dict[Grid, Launch] = {}
        self._references: dict[str, dict[str, Tensor]] = {}  # one device's results, by the step's name

    def end(self, *grids: Grid) -> None:
        for grid in grids:
            self.launches.pop(grid).end()

    def attempt(self, step: Step, grid: Grid, deadline: float) -> Outcome:
        if step.gpu_only and not self._cards:
            return Outcome("skipped", summary="needs a GPU")
        if step.needs and importlib.util.find_spec(step.needs) is None:
            return Outcome("skipped", summary=f"needs {step.needs}")
        if deadline - time.monotonic() < 5:
            return Outcome("NOT RUN", summary="The time was up. Name the step on the command line to run it alone.")
        if step.own_process:
            self.end(*self.launches)
        needs_reference = step.tolerance is not None and step.name not in self._references
        found = self._run(step, [grid, ALONE] if needs_reference else [grid], deadline)
        if step.own_process:
            self.end(*self.launches)
        if needs_reference and found[ALONE][0].verdict == "passed":
            self._references[step.name] = found[ALONE][0].value
        if failure := _failure(found):
            return failure
        values = [outcome.value for outcome in found[grid]]
        if step.tolerance is None:
            return Outcome("passed", summary=values[0] or "")
        return _compare(values, self._references[step.name], step.tolerance.limit)

    def _run(self, step: Step, grids: Sequence[Grid], deadline: float) -> dict[Grid, list[Outcome]]:
        """On all these grids at once."""
        missing = [grid for grid in grids if grid not in self.launches]
        deadline = min(deadline, time.monotonic() + step.seconds + (START_SECONDS if missing else 0))
        for grid in missing:
            self.launches[grid] = Launch(grid, self._cards, self._folder)
        for grid in grids:
            folder = self._folder / str(next(self._numbers))
            self.launches[grid].begin(step.function, folder, deadline)
        found = {grid: self.launches[grid].outcomes(deadline) for grid in grids}
        self.end(*(grid for grid in grids if any(outcome.verdict != "passed" for outcome in found[grid])))
        return found


def _failure(found: dict[Grid, list[Outcome]]) -> Outcome | None:
    bad = {
        "one device" if grid == ALONE else f"rank {rank}": outcome
        for grid, outcomes in found.items()
        for rank, outcome in enumerate(outcomes)
        if outcome.verdict != "passed"
    }
    if not bad:
        return None

    def lateness(who: str) -> tuple[int, bool]:
        """A rank that hangs, or that has only heard of another's error, is seldom the cause."""
        return ("CRASHED", "FAILED", "HUNG").index(bad[who].verdict), bad[who].summary.startswith("RankError")

    first = min(bad, key=lateness)
    details = "\n\n".join(f"--- {who}: {each.verdict}\n{each.details or each.summary}" for who, each in bad.items())
    return Outcome(bad[first].verdict, None, f"{first}: {bad[first].summary}", details)


def _compare(ranks: Sequence[dict[str, Tensor]], reference: dict[str, Tensor], limit: float) -> Outcome:
    errors = [
        (_error(results.get(name), reference.get(name)), f"{name} on rank {rank}")
        for rank, results in enumerate(ranks)
        for name in {*results, *reference}
    ]
    errors.sort(reverse=True)
    worst, where = errors[0] if errors else (math.inf, "no results")
    if worst <= limit:
        return Outcome("passed", summary=f"error {worst:.1e} of {limit:g} allowed")
    details = "\n".join(f"{error:.1e}  {name}" for error, name in errors[:12] if error > limit)
    return Outcome("FAILED", None, f"error {worst:.1e} of {limit:g} allowed, in {where}", details)


def _error(got: Tensor | None, want: Tensor | None) -> float:
    """Relative, by the norm. It is infinite for a tensor that is missing, has another shape, or holds a NaN."""
    if got is None or want is None or got.shape != want.shape:
        return math.inf
    error = ((got.double() - want.double()).norm() / want.double().norm().clamp(min=1e-30)).item()
    return math.inf if math.isnan(error) else error
