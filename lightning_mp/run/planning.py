"""Decides which plan a run follows, and from when.

A run starts on a guess from the module's structure. Before the first training step, and before the first evaluation
step if that comes earlier, a dry run of that step gives the plan. The real step is traced as a check, and changes the
plan if the model needed its values. A saved plan replaces all of that, and `dry_run=False` skips the dry run.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from lightning_mp._compat.notices import rank_zero_info, rank_zero_warn
from lightning_mp._compat.patches import Patches
from lightning_mp.comm.group import Group
from lightning_mp.comm.mesh import Mesh
from lightning_mp.params.reshard import is_sharded
from lightning_mp.plan.dry_run import trace_ahead
from lightning_mp.plan.peak import Tally, state_copies
from lightning_mp.plan.plan import Plan, Splits
from lightning_mp.plan.printing import size_text
from lightning_mp.plan.trace import Trace, guess
from lightning_mp.plan.tracer import Tracer
from lightning_mp.run.config import Config
from lightning_mp.tensor.context import Census, context_of

_DRY_RUN_SECONDS = 60.0
_WORTH_A_WARNING = 1 << 20  # bytes on a rank
# The trace behind the plan of each module that a run has left sharded. The module's next run starts from it.
_KEPT_TRACES: WeakKeyDictionary[nn.Module, Trace] = WeakKeyDictionary()


class Planning:
    """Holds a run's current plan. Its methods are collective over `agreeing`, the ranks that follow that plan.

    `ranks` is the size of the tensor-parallel group. With `traces=False` no step is traced.
    """

    def __init__(
        self, module: nn.Module, mesh: Mesh, config: Config, agreeing: Group, ranks: int, traces: bool = True
    ) -> None:
        self._module, self._mesh, self._config, self._agreeing, self._ranks = module, mesh, config, agreeing, ranks
        self._trace = self._first_trace()
        self._is_given = agreeing.broadcast_object(config.given_plan_fits(self._trace, ranks), 0, "planning")
        self.plan: Plan = self._broadcast(self._make_plan())
        self._traces_training = self._traces_evaluation = traces and ranks > 1 and not mesh.is_fake
        self._has_warned = False  # An unfinished dry run is reported only once.

    def _first_trace(self) -> Trace:
        """Returns the trace of the run that left the module sharded, unless the module has changed, or else a guess."""
        guessed, known = guess(self._module), _KEPT_TRACES.pop(self._module, None)
        if known is None or known.parameters != guessed.parameters or not is_sharded(self._module):
            return guessed
        layers = {(layer.weight, layer.shape) for layer in known.layers}
        return known if all((layer.weight, layer.shape) in layers for layer in guessed.layers) else guessed

    def keep_for_later_runs(self) -> None:
        _KEPT_TRACES[self._module] = self._trace

    def _make_plan(self) -> Plan:
        return self._config.make_plan(self._trace, self._ranks, self._is_given)

    def _broadcast(self, plan: Plan | None) -> Any:
        return self._agreeing.broadcast_object(plan, 0, "agreeing on the plan")

    def is_first(self, training: bool) -> bool:
        """Returns whether the next training or evaluation step is the one to trace."""
        return self._traces_training if training else self._traces_evaluation

    def plan_ahead(self, step: Callable, args: tuple) -> bool:
        """Plans from a dry run of `step(*args)` on the first rank. Returns whether there is a new plan."""
        if self._is_given or not self._config.dry_run:
            return False
        plan = None
        if self._agreeing.rank == 0 and self._may_shard_anything():
            seconds = min(_DRY_RUN_SECONDS, self._config.timeout.total_seconds() / 4)  # The other ranks wait meanwhile.
            trace, problem = trace_ahead(self._module, step, args, self._mesh, seconds)
            if problem is not None and not self._has_warned:
                self._has_warned = True
                rank_zero_warn(
                    f"The dry run that plans the sharding did not finish: {problem.rstrip('.')}. Results are not "
                    "affected, but the first step may be slower and need more memory than later ones. A saved plan "
                    "(`plan=path`) avoids that, and `dry_run=False` skips the dry run."
                )
            # A dry run that stopped early may have seen less than the current trace.
            if trace is not None and _weights_seen(trace) >= max(_weights_seen(self._trace), 1):
                self._trace = trace
                plan = self._make_plan()
        plan = self._broadcast(plan)
        self.plan = self.plan if plan is None else plan
        return plan is not None

    def _may_shard_anything(self) -> bool:
        least = self._config.least_shard_size
        has_large = any(len(shape) >= 2 and math.prod(shape) >= least for shape in self._trace.shardable.values())
        return has_large or self.plan.sharded_share > 0 or self.plan.context is not None

    @contextmanager
    def tracing(self, training: bool, optimizers: Sequence[Any]) -> Iterator[None]:
        """Traces the real step that runs inside it, and then plans again."""
        mesh, followed = self._mesh, self.plan
        tally = Tally(self._module, self._config.replicas(mesh).size // mesh.data.size)
        tracer = Tracer(self._module, followed.plain_functions, tally)
        with Patches() as patches, tracer.tracing():
            patches.set(context_of(mesh.model), "census", census := Census())
            yield
        self._trace = tracer.trace
        # A given plan may have been made without sequence parallelism.
        plan = self._make_plan() if not self._is_given or self._config.shards_tokens(self._ranks) else followed
        if plan.context is not None:
            layers = [(name, axis, shape) for name, (axis, shape) in census.splits.items()]
            plan = replace(plan, context=Splits(layers, census.gathers.most_common()))
        state, owners = state_copies(optimizers), mesh.data.size if self._config.uses_zero1(mesh.data.size) else 1
        peak = tally.peak(1 + state, 1 + state / owners) if training else tally.peak(0, 0)
        is_followed = dict(plan) == dict(followed) and (plan.by_tokens or None) == (followed.by_tokens or None)
        self.plan = self._broadcast(replace(plan, peak=peak if is_followed else None))
        self._traces_evaluation = False
        if training:
            self._traces_training = False


def _weights_seen(trace: Trace) -> int:
    return len({use.weight for use in trace.uses} | trace.lookups.keys() | trace.foreign.keys())


def report(plan: Plan, remedies: dict[str, str]) -> None:
    """Prints the plan, and warns if it shards nothing or saves little memory."""
    if plan.sharded_share or (plan.context is not None and plan.context.layers):
        rank_zero_info(f"\nlightning_mp: {plan}")  # The newline ends a progress bar's line.
        peak = plan.peak
        if peak is not None and peak.of_rank > max(2 * peak.of_one_device / plan.ranks, _WORTH_A_WARNING):
            told = [
                (size, f"{cause}: {remedies[cause]}" if cause in remedies else cause) for size, cause in peak.causes
            ]
            causes = "".join(f"\n  {size_text(size)} of {cause}" for size, cause in told[:3])
            rank_zero_warn(
                f"Each of {plan.ranks} ranks is predicted to need {peak.of_rank / peak.of_one_device:.0%} of "
                f"one device's memory, which is over twice its share. The largest causes are:{causes}"
            )
    elif plan.context is not None:
        rank_zero_warn(
            "No sample was split, so the ranks of a replica all do the same work. That begins at a linear layer, a "
            "table or a convolution whose input or output has min_shard_size elements. Lower that, or use "
            "model_parallel_size=1 for data parallelism."
        )
    else:
        rank_zero_warn(
            "Nothing was sharded, so the model-parallel ranks all do the same work. Lower min_shard_size, or use "
            f"model_parallel_size=1 for data parallelism.\n{plan}"
        )
