"""The configuration of a run, read as people write it in Python, in YAML or on a command line."""

import math
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from glob import escape
from typing import Any

from lightning_mp.comm.group import Group
from lightning_mp.comm.mesh import Mesh
from lightning_mp.plan import peak, plan_file, planner
from lightning_mp.plan.plan import Plan, Splits
from lightning_mp.plan.sequence import between_layers
from lightning_mp.plan.trace import Trace

_STYLES = {"column": "column", "colwise": "column", "row": "row", "rowwise": "row", "replicate": "replicate"}
_FLAGS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def _word(value: Any) -> Any:
    """Returns text stripped and in lower case, None for a word that means None, and other values unchanged."""
    if not isinstance(value, str):
        return value
    word = value.strip("\ufeff \t\r\n").lower()
    return None if word in ("none", "null", "~") else word


def _number(value: Any) -> float:
    """Returns NaN for what is not a number, so that it fails every comparison."""
    try:
        return math.nan if isinstance(value, bool) else float(_word(value))
    except (TypeError, ValueError):
        return math.nan


def whole_number(name: str, value: Any, least: int = 1) -> int | None:
    """Parses an optional integer. As in the functions below, `name` is the setting's name for the error message."""
    if _word(value) is None:
        return None
    number = _number(value)
    if not (number >= least and number.is_integer()):
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(number)


def count(name: str, value: Any, least: int = 1) -> int:
    """Parses a required integer."""
    found = whole_number(name, value, least)
    if found is None:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return found


def number(name: str, value: Any) -> float:
    if not 0 < _number(value) < math.inf:
        raise ValueError(f"{name} must be a positive number, not {value!r}.")
    return _number(value)


def flag(name: str, value: Any) -> bool:
    if str(_word(value)).lower() not in _FLAGS:
        raise ValueError(f"{name} must be true or false, not {value!r}.")
    return _FLAGS[str(_word(value)).lower()]


def flag_or_globs(name: str, value: Any) -> bool | tuple[str, ...]:
    if value is None or str(_word(value)).lower() in _FLAGS:
        return value is not None and flag(name, value)
    is_list = isinstance(value, Iterable) and not isinstance(value, (str, Mapping))
    globs = list(value) if is_list else [value]
    if not all(isinstance(glob, str) for glob in globs):
        raise ValueError(f"{name} must be true, false or globs of module names, as in ['net.layers.*'], not {value!r}.")
    return tuple(glob.strip() for glob in globs) or False


def one_of(name: str, value: Any, options: tuple[str, ...]) -> str | None:
    if _word(value) not in (None, *options):
        raise ValueError(f"{name} must be one of {', '.join(options)}, not {value!r}.")
    return _word(value)


def duration(value: Any) -> timedelta:
    if _word(value) is None:
        return timedelta(minutes=30)
    seconds = value.total_seconds() if isinstance(value, timedelta) else _number(value)
    if not 0 < seconds < 1e9:
        raise ValueError(f"timeout must be a positive number of seconds or a timedelta, not {value!r}.")
    return timedelta(seconds=seconds)


def styles(plan: Any) -> dict[str, str]:
    """Parses the `plan` argument into a map from globs of layer names to "column", "row" or "replicate"."""
    if _word(plan) is None:
        return {}
    if isinstance(plan, Plan):  # One that had to replicate every layer says nothing about another mesh.
        has_chosen = plan.ranks > 1 and plan.context is None
        return {escape(name): style for name, style in plan.items() if has_chosen or style != "replicate"}
    if not isinstance(plan, Mapping):
        found_instead = "There is no file" if isinstance(plan, (str, os.PathLike)) else "It is"
        raise ValueError(
            "plan must map layer names to styles, as in {'net.*': 'column'}, or be a plan's file. "
            f"{found_instead} {plan!r}."
        )
    found: dict[str, str] = {}
    for glob, style in plan.items():
        if isinstance(style, Mapping):  # A command line turns `plan.net.0=row` into nested keys.
            found |= {f"{glob}.{rest}": inner for rest, inner in styles(style).items()}
        elif isinstance(style, str) and _word(style) in _STYLES:
            found[str(glob).strip()] = _STYLES[_word(style)]
        else:
            raise ValueError(f"plan: {glob!r} has the unknown style {style!r}. Use 'column', 'row' or 'replicate'.")
    return found


@dataclass(frozen=True)
class Config:
    """The strategy's arguments, parsed and checked."""

    model_parallel_size: int | None
    data_parallel_size: int | None
    is_auto: bool
    plan: dict[str, str]  # globs of layer names -> styles
    min_shard_size: int | None
    layerwise: bool
    shared_memory: bool
    shard_optimizer: bool
    sharded_checkpoint: bool
    keep_sharded: bool | None
    bucket_bytes: int
    broadcast_buffers: bool
    timeout: timedelta = timedelta(minutes=30)
    given_plan: Plan | None = None  # A run reuses this plan if it fits, and otherwise only its styles in `plan`.
    shard_weights: bool = False
    activation_checkpointing: bool | tuple[str, ...] = False  # or globs of module names
    sequence_parallel: bool = False
    dry_run: bool = True
    context_parallel: bool = False

    def __post_init__(self) -> None:
        if self.context_parallel and self.layerwise:
            raise ValueError("context_parallel splits each sample, and layerwise gives each rank its own. Choose one.")

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> "Config":
        ours = defaultdict(lambda: None, {name: value for name, value in given.items() if _word(value) is not None})
        automatic = _word(ours["model_parallel_size"]) == "auto"
        off = ("layerwise", "shard_optimizer", "shard_weights", "sequence_parallel", "sharded_checkpoint")
        flags = dict.fromkeys((*off, "context_parallel"), False)
        flags |= dict.fromkeys(("shared_memory", "broadcast_buffers", "dry_run"), True)
        plan = ours["plan"]
        if isinstance(plan, (str, os.PathLike)) and os.path.isfile(os.path.expanduser(plan)):
            plan = plan_file.read(os.path.expanduser(plan))
        return cls(
            model_parallel_size=None if automatic else whole_number("model_parallel_size", ours["model_parallel_size"]),
            data_parallel_size=whole_number("data_parallel_size", ours["data_parallel_size"]),
            is_auto=automatic,
            plan=styles(plan),
            given_plan=plan if isinstance(plan, Plan) else None,
            timeout=duration(ours["timeout"]),
            min_shard_size=whole_number("min_shard_size", ours["min_shard_size"], least=0),
            keep_sharded=None if _word(ours["keep_sharded"]) is None else flag("keep_sharded", ours["keep_sharded"]),
            activation_checkpointing=flag_or_globs("activation_checkpointing", ours["activation_checkpointing"]),
            bucket_bytes=int(number("bucket_cap_mb", ours.get("bucket_cap_mb", 25)) * 2**20),
            **{name: flag(name, ours.get(name, default)) for name, default in flags.items()},
        )

    def replicas(self, mesh: Mesh) -> Group:
        """Returns this rank and those that work on other samples."""
        return mesh.world if self.layerwise else mesh.data

    @property
    def least_shard_size(self) -> int:
        """`min_shard_size`, or its default."""
        return planner.MIN_SHARD_SIZE if self.min_shard_size is None else self.min_shard_size

    def uses_fsdp(self, data_size: int) -> bool:
        return self.shard_weights and data_size > 1

    def uses_zero1(self, data_size: int) -> bool:
        """Under FSDP the optimizer's state is already sharded."""
        return self.shard_optimizer and not self.uses_fsdp(data_size)

    def remedies(self) -> dict[str, str]:
        """Returns what would help against each cause of a rank's peak, leaving out the options that are set."""
        names = ["sequence_parallel"] * (not self.context_parallel) + ["activation_checkpointing"]
        unset = [name for name in names if not getattr(self, name)]
        options = " or ".join(f"{name}=True" for name in unset)
        sharding = "" if self.shard_weights else ", or use replicas with shard_weights=True"
        return {
            peak.ACTIVATIONS: f"set {options}" if options else "use more replicas with smaller batches",
            peak.WEIGHTS: "set shard_weights=True" if self.context_parallel else f"see the plan's reasons{sharding}",
        }

    def given_plan_fits(self, trace: Trace, ranks: int) -> bool:
        plan = self.given_plan
        if plan is None or (plan.context is not None) != self.splits_sample(ranks):
            return False
        return plan.fits(trace, ranks, self.layerwise)

    def splits_sample(self, ranks: int) -> bool:
        """Returns whether context parallelism is in effect in a replica of that size."""
        return self.context_parallel and ranks > 1

    def shards_tokens(self, ranks: int) -> bool:
        """Returns whether sequence parallelism is in effect in a tensor-parallel group of that size."""
        return self.sequence_parallel and ranks > 1 and not self.layerwise and not self.context_parallel

    def make_plan(self, trace: Trace, ranks: int, keeps_given: bool = False) -> Plan:
        """Plans a traced step. With `keeps_given`, only the given plan's sequence parallelism may change."""
        if keeps_given and self.given_plan is not None:
            plan = self.given_plan
        elif self.splits_sample(ranks):
            # Only the layers that the user has named are sharded.
            plan = replace(planner.make_plan(trace, ranks, self.plan, sys.maxsize), context=Splits())
        else:
            plan = planner.make_plan(trace, ranks, self.plan, self.min_shard_size, self.layerwise)
        if not self.shards_tokens(ranks):
            return plan if plan.by_tokens is None else replace(plan, by_tokens=None)
        if plan.by_tokens is not None and trace.is_guess:
            return plan
        return replace(plan, by_tokens=between_layers(plan, trace))

    def model_size(self, devices: int, nodes: int) -> int:
        """Returns the number of ranks in a replica, and raises if the mesh does not fit the devices."""
        world, model, data = devices * nodes, self.model_parallel_size, self.data_parallel_size
        size = model or (world // data if data else devices)
        if not size or world % size or (data and size * data != world):
            asked = " and ".join(
                f"{k}={v}" for k, v in (("model_parallel_size", model), ("data_parallel_size", data)) if v
            )
            raise ValueError(
                f"A mesh with {asked} does not fit {world} device{'s' if world > 1 else ''} (devices={devices}, "
                f"num_nodes={nodes}). model_parallel_size × data_parallel_size must equal the number of devices."
            )
        return size
