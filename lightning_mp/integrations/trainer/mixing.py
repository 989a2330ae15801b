"""Rejects a script that mixes the two meanings of the world size: the number of replicas, and that of processes.

A sum over all processes must not be divided by the number of replicas, nor the reverse. The sum and the division may be
in different hooks, and Python does not show most divisions. So the checks look at what the script has been told, and
not at what it has computed.
"""

from typing import NoReturn

from lightning_mp._compat.notices import rank_zero_warn
from lightning_mp.integrations.trainer.running_hook import Hook, last_counted
from lightning_mp.integrations.trainer.world_size import Reading

_REMEDY = (
    "To count each sample once, use `data_parallel_size` and `data_parallel_rank` of `trainer.strategy`, and pass "
    "`group=trainer.strategy.data_parallel_group` to collectives. To work with all processes, use "
    "`dist.get_world_size(dist.group.WORLD)`."
)


class Mixing:
    """Runs the checks for as long as the strategy lives. They raise only on the ranks whose code has mixed the two."""

    def __init__(self, kept_from: str | None = None) -> None:
        self._readings: list[Reading] = []  # These gave the number of replicas, which the script may still hold.
        # The call sites at which earlier hooks have done the following.
        self._counted_at = kept_from  # One has got the number of replicas, and may have put it into a total.
        self._summed_at: str | None = None  # One has summed over all processes, and not divided by their number.
        self._named_at: str | None = None  # One has formatted the rank, as into a file's name.

    def follow(self, reading: Reading) -> None:
        """Adds a reading of the number of replicas. Of the older ones, one for each call site is kept."""
        kept = {each.call_site: each for each in self._readings if each.holders or each.has_escaped}
        self._readings = [*kept.values(), reading]

    def held_from(self) -> str | None:
        """Returns the call site of a number of replicas that the script still holds."""
        return next((each.call_site for each in self._readings if each.holders), None)

    def kept_from(self) -> str | None:
        """Returns the call site of a number of replicas, if the script may still have anything computed from it."""
        escaped = (each.call_site for each in self._readings if each.has_escaped)
        return self.held_from() or self._counted_at or next(escaped, None)

    def before_collective(self, hook: Hook, call_site: str, is_sum: bool) -> None:
        """Checks a collective of the user's that is about to run over all processes."""
        if replicas_at := hook.got_replicas_at or self.held_from():
            _reject_replicas(replicas_at, f"{call_site} runs a collective over all processes")
        hook.has_summed |= is_sum

    def after_hook(self, hook: Hook, replicas: int) -> None:
        """Checks a hook that has ended. Only now is it known which of its readings it has computed with."""
        self._check_sums(hook)
        _check_process_readings(hook)
        if not hook.sets_up:
            self._check_ranks(hook, replicas)

    def _check_sums(self, hook: Hook) -> None:
        """Rejects a sum over all processes that the script could divide by the number of replicas."""
        if hook.over_processes_at and (call_site := hook.got_replicas_at or self.held_from()):
            _reject_replicas(call_site, f"{hook.over_processes_at} combines the values of all processes")
        if hook.has_summed and not (last_counted(hook.process_readings) or hook.has_asked_world):
            self._summed_at = hook.over_processes_at
            if call_site := self.kept_from():
                _reject_replicas(call_site, f"{self._summed_at} sums over all processes")
        if hook.got_replicas_at and not hook.sets_up and not hook.over_replicas_at:
            self._counted_at = hook.got_replicas_at
            if self._summed_at:
                _reject_replicas(self._counted_at, f"{self._summed_at} has summed over all processes")

    def _check_ranks(self, hook: Hook, replicas: int) -> None:
        """Rejects work or files that are split by the rank of a process, but counted by the number of replicas."""
        # A rank that is formatted on the same line as the world size is a message such as "rank 1 of 4", not a name.
        beside_sizes = {each.call_site for each in hook.replica_readings if each.is_printed}
        names = (
            each.call_site for each in hook.rank_readings if each.is_printed and each.call_site not in beside_sizes
        )
        self._named_at = next(names, self._named_at)
        sizes = [each for each in hook.replica_readings if each.is_counted and not each.is_multiplied]
        if not sizes or hook.over_replicas_at:
            return
        if rank_at := last_counted(hook.rank_readings):
            fact = f"{rank_at} reads the rank of a process, by which it may split its work"
        elif self._named_at and replicas > 1 and not hook.is_frequent:
            fact = f"{self._named_at} formats the rank of a process, by which it may name a file for each"
        else:
            return
        if call_site := next((each.call_site for each in sizes if not each.is_printed), None):
            _reject_replicas(call_site, fact)
        rank_zero_warn(f"{_mixes(sizes[0].call_site, fact)} If it only prints them, all is well.")


def _check_process_readings(hook: Hook) -> None:
    """Rejects uses of the number of processes for which the number of replicas would be right."""
    if (call_site := last_counted(hook.process_readings)) and hook.over_replicas_at and hook.counts_replicas:
        _reject_processes(call_site, f"{hook.over_replicas_at} combines the values of the replicas")
    for each in hook.process_readings:
        if each.was_divisor and hook.sets_up and not hook.rank_readings:
            _reject_processes(each.call_site, "it seems to divide a batch by it")
        if each.is_accumulated and hook.is_frequent and hook.over_processes_at:
            _reject_processes(each.call_site, "it seems to count samples with it")


def _mixes(call_site: str, fact: str) -> str:
    return f"{call_site} has been given the number of replicas as the world size, but {fact}. {_REMEDY}"


def _reject_replicas(call_site: str, fact: str) -> NoReturn:
    raise ValueError(_mixes(call_site, fact))


def _reject_processes(call_site: str, fact: str) -> NoReturn:
    raise ValueError(
        f"{call_site} has been given the number of processes as the world size, but {fact}. Several processes share a "
        "replica and its samples, so use `trainer.strategy.data_parallel_size` there."
    )
