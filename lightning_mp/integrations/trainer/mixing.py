"""Refuses a script that mixes the two meanings of the world size: the number of replicas, and that of processes.

A sum over all processes must not be divided by the number of replicas, nor the reverse. The sum and the division may be
in different hooks, and Python does not show most divisions. So the check is on what the script has been told.
"""

from typing import NoReturn

from lightning_mp.integrations.trainer.running_hook import Hook, last_counted
from lightning_mp.integrations.trainer.world_size import Reading

REMEDY = (
    "To count each sample once, use `data_parallel_size` and `data_parallel_rank` of `trainer.strategy`, and pass "
    "`group=trainer.strategy.data_parallel_group` to collectives. To work with all processes, use "
    "`dist.get_world_size(dist.group.WORLD)`."
)


class Mixing:
    """It lasts for as long as the strategy, and raises only on the ranks whose code has mixed the two."""

    def __init__(self, kept_from: str | None = None) -> None:
        self._readings: list[Reading] = []  # that gave the number of replicas, and that the script may still have
        self._counted_at = kept_from  # where an earlier hook has got the number that it may have put into a total
        self._summed_at: str | None = None  # where one has summed over all processes

    def follow(self, reading: Reading) -> None:
        kept = {each.place: each for each in self._readings if each.holders or each.has_escaped}
        self._readings = [*kept.values(), reading]

    def held_from(self) -> str | None:
        return next((each.place for each in self._readings if each.holders), None)

    def kept_from(self) -> str | None:
        """Where the script has got the number of replicas, if it may still have anything that was made of it."""
        escaped = (each.place for each in self._readings if each.has_escaped)
        return self.held_from() or self._counted_at or next(escaped, None)

    def before_collective(self, hook: Hook, place: str, is_sum: bool) -> None:
        """Checks a collective of the user's that is about to run over all processes."""
        if replicas_at := hook.got_replicas_at or (self.kept_from() if is_sum else self.held_from()):
            _refuse(replicas_at, f"{place} runs a collective over all processes")
        if is_sum:
            self._summed_at = place

    def after_hook(self, hook: Hook, is_first_rank: bool) -> None:
        """Only now is it known which of its readings the hook has computed with."""
        replicas_at, processes_at = hook.got_replicas_at, last_counted(hook.process_readings)
        if hook.over_processes_at and (place := replicas_at or self.held_from()):
            _refuse(place, f"{hook.over_processes_at} combines the values of all processes")
        if processes_at and hook.over_replicas_at and hook.counts_replicas:
            _refuse_processes(processes_at, f"{hook.over_replicas_at} combines the values of the replicas")
        for each in hook.process_readings:
            if each.has_divided and hook.sets_up and not hook.rank_readings:
                _refuse_processes(each.place, "it seems to divide a batch by it")
            if each.is_accumulated and hook.is_frequent and hook.over_processes_at:
                _refuse_processes(each.place, "it seems to count samples with it")
        if replicas_at and not hook.sets_up and not hook.over_replicas_at:
            if not is_first_rank and (rank_at := last_counted(hook.rank_readings)):
                _refuse(replicas_at, f"{rank_at} computes with the rank of a process")
            if self._summed_at:
                _refuse(replicas_at, f"{self._summed_at} has summed over all processes")
            self._counted_at = replicas_at


def _refuse(place: str, fact: str) -> NoReturn:
    raise ValueError(f"{place} has been given the number of replicas as the world size, but {fact}. {REMEDY}")


def _refuse_processes(place: str, fact: str) -> NoReturn:
    raise ValueError(
        f"{place} has been given the number of processes as the world size, but {fact}. Several processes share a "
        "replica and its samples, so use `trainer.strategy.data_parallel_size` there."
    )
