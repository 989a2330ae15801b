"""What the user's code has done so far in one call of a hook or a step."""

from dataclasses import dataclass, field

from lightning_mp.integrations.trainer.world_size import Reading


def last_counted(readings: list[Reading]) -> str | None:
    """The place of the last one that the script has computed with."""
    return next((each.place for each in reversed(readings) if each.is_counted), None)


@dataclass
class Hook:
    """Outside any hook, the name is empty."""

    name: str = ""
    # The readings of the world size that gave the replicas, those that gave the processes, and those of the rank.
    readings: list[Reading] = field(default_factory=list)
    process_readings: list[Reading] = field(default_factory=list)
    rank_readings: list[Reading] = field(default_factory=list)
    split_readings: list[Reading] = field(default_factory=list)  # of the world size, in one expression with the rank
    # Where the hook's own sums and gathers were last over all processes, and over the replicas.
    over_processes_at: str | None = None
    over_replicas_at: str | None = None
    has_summed: bool = False  # by a collective of torch.distributed's over all processes
    has_asked_world: bool = False  # for the size of `dist.group.WORLD`, which has only one meaning
    is_redirected: bool = False  # its all-reduce over all processes has run over the replicas
    has_gathered_from_one: bool = False  # `self.all_gather` has returned a tensor as it is, as on one device
    verdicts: dict[bool, str] = field(default_factory=dict)  # on whether its values were copies: see `counting.py`
    has_own_sampler: bool = False  # it has iterated over a sampler that gives each process other samples
    has_changed_sampler: bool = False  # or over one that was made for the processes, and is split by replica
    has_run_alone: bool = False  # it has run a sharded module on inputs that only this rank has
    calls_alone: int | None = None  # the gate's count of such calls at the start, while the hook runs

    @property
    def got_replicas_at(self) -> str | None:
        return last_counted(self.readings)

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
        """False once the hook has dealt with the processes itself."""
        return not (self.over_processes_at or self.has_own_sampler or last_counted(self.split_readings))
