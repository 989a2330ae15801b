"""The record of what the user's code has done so far in one call of a hook or a step."""

from dataclasses import dataclass, field

from lightning_mp.integrations.trainer.world_size import Reading


def last_counted(readings: list[Reading]) -> str | None:
    """Returns the call site of the last reading that the script has computed with."""
    return next((each.call_site for each in reversed(readings) if each.is_counted), None)


@dataclass
class Hook:
    """Outside any hook the name is empty. A field whose name ends in `_at` holds a call site."""

    name: str = ""

    # The numbers that the hook has read.
    replica_readings: list[Reading] = field(default_factory=list)  # The world size counted replicas.
    process_readings: list[Reading] = field(default_factory=list)  # The world size counted processes.
    split_readings: list[Reading] = field(default_factory=list)  # It did so in one expression with the rank.
    rank_readings: list[Reading] = field(default_factory=list)
    has_asked_world: bool = False  # It has read the size of `dist.group.WORLD`, which always counts processes.

    # The hook's own sums and gathers.
    over_processes_at: str | None = None
    over_replicas_at: str | None = None
    has_summed: bool = False  # It has summed over all processes with torch.distributed.
    is_redirected: bool = False  # An all-reduce that it wrote for all processes has run over the replicas.
    has_gathered_from_one: bool = False  # `self.all_gather` has returned a tensor unchanged, as on one device.
    verdicts: dict[bool, str] = field(default_factory=dict)  # They say whether its values were copies (counting.py).

    # The hook's own loops over data.
    has_own_sampler: bool = False  # It has iterated over a sampler that gives each process different samples.
    has_changed_sampler: bool = False  # It has iterated over one that was meant to, but is split by replica.
    has_run_solo: bool = False  # It has run a sharded module on inputs that only this rank has.
    solo_calls_at_start: int | None = None  # The gate's count of such calls. It is None once the hook has ended.

    @property
    def got_replicas_at(self) -> str | None:
        return last_counted(self.replica_readings)

    @property
    def is_step(self) -> bool:
        return self.name.endswith("_step")

    @property
    def is_frequent(self) -> bool:
        return self.is_step or any(word in self.name for word in ("batch", "backward", "grad"))

    @property
    def makes_loaders_or_optimizers(self) -> bool:
        return self.name.endswith("dataloader") or self.name == "configure_optimizers"

    @property
    def sets_up(self) -> bool:
        return self.makes_loaders_or_optimizers or self.name in ("setup", "configure_model", "on_fit_start")

    @property
    def counts_replicas(self) -> bool:
        """It is False once the hook has run a collective over all processes, or has split work among them."""
        return not (self.over_processes_at or self.has_own_sampler or last_counted(self.split_readings))
