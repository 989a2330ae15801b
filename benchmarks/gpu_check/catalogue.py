"""All steps, in the order in which they run."""

import re
from collections.abc import Sequence

from gpu_check import comparisons, failures, measurements  # noqa: F401  (importing a module adds its steps)
from gpu_check.steps import STEPS, Grid, Step


def _holds(title: str, word: str) -> bool:
    """Or a word that begins so."""
    return re.search(rf"\b{re.escape(word)}", title, re.IGNORECASE) is not None


def select(words: Sequence[str]) -> list[tuple[Step, Grid]]:
    """Each step with each of its grids, if the name or the grid holds one of the words. Without words, all."""
    steps = sorted(STEPS, key=lambda step: step.last)
    jobs = {f"{step.name} {grid}": (step, grid) for step in steps for grid in step.grids}
    for word in words:
        if not any(_holds(title, word) for title in jobs):
            raise ValueError(f"No step has '{word}' in its name. The steps: {'; '.join(step.name for step in steps)}")
    return [job for title, job in jobs.items() if not words or any(_holds(title, word) for word in words)]
