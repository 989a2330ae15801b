"""One run of a module on a mesh. A loop drives it like this:

engine = Engine(module, mesh, config, loop)
engine.start()
loop.optimizers = [optimizer := SGD(module.parameters())]
engine.adopt_optimizers()
for batch in loader:
    loss = engine.step(compute_loss, (engine.share_batch(batch),), training=True)
    with engine.backward():
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    loop.updates += 1
engine.close()
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_mp._compat.dynamo import draw_as_eager_code, eagerly
from lightning_mp._compat.patches import Patches
from lightning_mp.comm import profiling
from lightning_mp.comm.mesh import Mesh
from lightning_mp.init import materialise
from lightning_mp.layerwise import feed_forward
from lightning_mp.layerwise.dispatch import Layerwise
from lightning_mp.params import exporters, four_bit  # noqa: F401  (`exporters` is imported for its patches)
from lightning_mp.params.fsdp.lifetime import join_fsdp, keep_fsdp_for_leftovers
from lightning_mp.params.linear import show_cuts
from lightning_mp.params.optimizer.order import OptimizerOrder
from lightning_mp.params.optimizer.sharded import ShardedOptimizer, ShardedOptimizers
from lightning_mp.params.reducer import Reducer
from lightning_mp.params.reshard import is_sharded
from lightning_mp.params.weight_store import DEFAULT_STORE, store_of
from lightning_mp.plan.plan import Plan
from lightning_mp.run.agreement import Agreement
from lightning_mp.run.batch import BatchBroadcast
from lightning_mp.run.config import Config
from lightning_mp.run.loaders import Loaders
from lightning_mp.run.loop import Goal, Loop
from lightning_mp.run.module_state import NewParameters, broadcast_attributes, broadcast_buffers, broadcast_weights
from lightning_mp.run.outputs import with_full_tensors
from lightning_mp.run.planning import Planning, report
from lightning_mp.run.recomputation.calls import Recomputation
from lightning_mp.run.sharder import Sharder
from lightning_mp.run.solo.serving import Serving
from lightning_mp.tensor import custom_functions, mirrors
from lightning_mp.tensor.compiled.recording import use_our_backend
from lightning_mp.tensor.context import Context, context_of
from lightning_mp.tensor.context_parallel.layers import Splitter
from lightning_mp.tensor.gradient_memory import GradientMemory
from lightning_mp.tensor.logits.heads import Heads, head_shapes
from lightning_mp.tensor.mode import Level

_CPU = torch.device("cpu")
_MIN_FSDP_SIZE = 1 << 14  # FSDP skips smaller weights, such as norms, which would cost more than they save


class Engine:
    """One run of a module on a mesh. Every method is collective. `previous` is the engine of the module's last run."""

    def __init__(
        self,
        module: nn.Module,
        mesh: Mesh,
        config: Config,
        loop: Loop,
        goal: Goal = Goal.TRAIN,
        device: torch.device = _CPU,
        previous: "Engine | None" = None,
    ) -> None:
        self.module, self.mesh, self.config, self._loop, self._goal = module, mesh, config, loop, goal
        self._trains = goal is Goal.TRAIN
        self.replicas = config.replicas(mesh)
        if self._trains and self.replicas.size > 1 and any(map(nn.parameter.is_lazy, module.parameters())):
            raise ValueError(
                "Replicas would initialise lazy layers differently. Run one batch through the module first."
            )
        self._tp_size = mesh.model.size
        self._uses_fsdp, self._uses_zero1 = config.uses_fsdp(mesh.data.size), config.uses_zero1(mesh.data.size)
        if config.layerwise and goal is Goal.PREDICT and not (is_sharded(module) or materialise.has_meta(module)):
            self._tp_size = 1  # the ranks may have different numbers of batches, so they must not wait for each other
        agreeing = mesh.world if self._trains or self._uses_fsdp else mesh.model
        # A replica may have no batch to evaluate, and so nothing to trace.
        traces = self._trains or not self._uses_fsdp
        self._planning = Planning(module, mesh, config, agreeing, self._tp_size, traces)
        least = _MIN_FSDP_SIZE if config.min_shard_size is None else config.min_shard_size
        shards_weights = self._uses_fsdp or (config.shard_weights and config.splits_sample(self._tp_size))
        self._sharder = Sharder(module, mesh, agreeing, device, min_size=least if shards_weights else None)
        self._reshard_after: int | None = None  # the number of updates after which a changed plan takes effect
        self._reported: dict[str, str] | None = None if previous is None else previous._reported

        self.optimizers: ShardedOptimizers = ShardedOptimizers() if previous is None else previous.optimizers
        self.optimizer_may_draw = False  # true if an optimizer is not torch's own, and so may draw random numbers
        self._optimizer_order = OptimizerOrder(module, mesh, config.shard_optimizer or self._uses_fsdp)
        self._reducer: Reducer | None = None
        self._gradient_memory = GradientMemory()
        self._buffers_are_due = True

        # Ranks that work on the same samples get the first one's batches and random state.
        self._broadcast = BatchBroadcast(mesh.model, device) if mesh.model.size > 1 and not config.layerwise else None
        self.loaders = None if self._broadcast is None else Loaders(self._broadcast, mesh.data, config.dry_run)
        self.agreement: Agreement | None = None
        self.serving: Serving | None = None  # lets code run on some ranks only
        self._context: Context | None = None
        self._store = DEFAULT_STORE
        self._recomputation: Recomputation | None = None
        self._heads: Heads | None = None
        self._splitter: Splitter | None = None
        self._patches = Patches()
        self._is_tracing = False  # whether the current step is being traced
        self._awaited: list[str] | None = None  # tensors that have no values until a checkpoint is loaded

    @property
    def plan(self) -> Plan:
        return self._planning.plan

    # The start and the end

    def start(self, loaded_later: Collection[str] = ()) -> None:
        """Broadcasts rank 0's module and shards it. Meta tensors get their values, unless they are `loaded_later`."""
        module, mesh, config = self.module, self.mesh, self.config
        if mesh.model.size > 1 or config.shard_optimizer or self._uses_fsdp or is_sharded(module):
            self._context = context = context_of(mesh.model)
            self._patches.enter(context.in_run())
            self._patches.set(context, "verdicts", {})  # Ranks may have kept different ones from earlier runs.
            custom_functions.guard_aliases(self._patches, module)
            context.set_mode(Level.SAMPLES, Layerwise() if config.layerwise and mesh.model.size > 1 else None)
            mirrors.drop_unless_common(context, mesh.world)
            join_fsdp(self._patches, context, mesh, self._uses_fsdp)
        if quantised := {name: each for name, each in module.named_modules() if four_bit.is_layer(each)}:
            self._sharder.quantise(self.plan, quantised)
            if self._context is not None:
                four_bit.run_on_shards(self._patches, list(quantised.values()))
        broadcast_weights(module, mesh.world)
        if not config.layerwise:
            broadcast_attributes(module, mesh.model, self._loop.per_rank_modules)
        if materialise.has_meta(module) and not mesh.is_fake:
            self._awaited = self._sharder.give_values(self.plan, loaded_later)
        self._follow_plan([])
        # The move does nothing on a rank whose device already has the module. So it must come before the ranks begin to
        # compare their edits and to name their tensors.
        self._loop.move_module()
        store_of(self._context).clear_edits()
        if self._context is not None and mesh.data.size > 1 and not self._uses_fsdp:
            keep_fsdp_for_leftovers(self._patches, self._context, mesh)
        self._store = store_of(self._context)

        has_peers = self.replicas.size > 1 or (mesh.world.size > 1 and not mesh.is_deterministic)
        if self._trains and has_peers:
            self._reducer = Reducer(module, mesh, self.replicas, config.bucket_bytes, self._store)
            self._patches.on_undo(self._reducer.detach)
        if self._trains and self._context is not None:
            self._patches.set(self._context, "gradient_memory", self._gradient_memory)
            self._patches.on_undo(self._gradient_memory.release)
        self._new_parameters = NewParameters(module)
        self._store.set_weights(self._new_parameters.in_order())
        if mesh.world.size > 1:  # autograd's device and host threads would race to their collectives
            self._patches.enter(torch.autograd.set_multithreading_enabled(False))
        spans_replicas = self._store.spans_replicas or (self._uses_zero1 and self._trains and mesh.data.size > 1)
        random_state = None if self._broadcast is None else self._broadcast.random_state
        if self._tp_size > 1 or spans_replicas:
            self.serving = Serving(
                self._patches, module, mesh, lambda: self._loop.optimizers, spans_replicas, random_state
            )
        if self._tp_size > 1:
            assert self.serving is not None
            self.agreement = Agreement(module, self.serving, random_state, self._new_parameters)
            self.agreement.listen(self._patches, lambda: self._loop.optimizers)
            if config.layerwise:
                feed_forward.pair_layers(self._patches)
            else:
                draw_as_eager_code(self._patches)
        if self._trains and config.activation_checkpointing:
            self._recomputation = Recomputation(self._patches, module, config.activation_checkpointing, self._loop)
        if shapes := head_shapes(module):
            self._patches.set(self, "_heads", Heads(self._patches, shapes, use_our_backend))
        if config.splits_sample(self._tp_size):
            least = config.least_shard_size
            with self._layers_patched():  # It wraps the heads' `forward`.
                self._patches.set(
                    self, "_splitter", Splitter(self._patches, module, mesh.model, least, use_our_backend)
                )

    @contextmanager
    def _layers_patched(self, training: bool | None = None) -> Iterator[None]:
        """Wraps a step, or without `training` a backward pass, in which a checkpoint must run the same code again."""
        with ExitStack() as stack:
            if self._heads is not None:
                stack.enter_context(self._heads.patched() if training is None else self._heads.step(training))
            if self._splitter is not None:
                stack.enter_context(self._splitter.patched())
            yield

    def shard_alike(self, copies: Sequence[nn.Module]) -> None:
        """Broadcasts deep copies of the module and shards them as it is sharded.

        Does nothing if some ranks lack them.
        """
        if self._context is None or not self.mesh.world.all_equal(len(copies), "counting copies"):
            return
        for each in copies:
            broadcast_weights(each, self.mesh.world)
            self._sharder.add_copy(each)

    def check_loaded(self, state: Mapping[str, Tensor]) -> None:
        """Checks that a checkpoint has supplied the tensors that `start` left without values."""
        awaited, self._awaited = self._awaited, None
        if awaited is not None:
            materialise.check_loaded(self.module, awaited, state, self.mesh.world)

    def close(self, keep_sharded: bool | None = False) -> None:
        """Ends the run. Unshards the module and its optimizers, unless they are to stay sharded or a rank failed.

        With `keep_sharded=None` they stay sharded only if a host lacks the memory.
        """
        try:
            with self.lockstep("the end of a run"):
                self._close(keep_sharded)
        finally:
            self._patches.undo()
            self.serving = self.agreement = None

    def _close(self, keep_sharded: bool | None) -> None:
        context, self._context = self._context, None
        if self._reducer is not None:
            self._reducer.detach()
        if context is not None:
            context.clear_step_caches()
            mirrors.settle(context)
        if keep_sharded is None and context is not None and not self.mesh.health.broken:
            keep_sharded = not self._sharder.hosts_have_room(self._loop.optimizers)
        if keep_sharded:
            self._planning.keep_for_later_runs()
        if self.mesh.health.broken:
            if not self.optimizers.any_uses_zero1:
                self.optimizers.release()
            return
        if self.agreement is not None:
            self.agreement.before_end()
        if self.serving is not None:
            self.serving.drop_differing_gradients()
        if keep_sharded:
            self.optimizers.leave_device()
        else:
            self.optimizers.release()
            self._sharder.unshard(
                self._loop.optimizers, self.serving.unshard_leftovers if self.serving else lambda _: None
            )
        self.mesh.drain("the end of a run")  # rank 0 hosts the store, so it must outlive the others

    # Code that all ranks run, and code that only some may

    def lockstep(self, tag: str) -> AbstractContextManager:
        """Wraps code in which all ranks make the same calls, so that they need no roll calls."""
        return nullcontext() if self.serving is None else self.serving.gate.lockstep(tag)

    def outside_lockstep(self, tag: str) -> AbstractContextManager:
        """Wraps the user's code inside `lockstep`, where the ranks may diverge again."""
        return nullcontext() if self.serving is None else self.serving.gate.outside_lockstep(tag)

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Wraps an optimizer's step, including its closure."""
        with self.lockstep("an optimizer's step"):
            yield
            self._store.wait_for_replicas("the end of an optimizer's step")  # before the weights are used or saved

    def check_consistency(self) -> None:
        """Raises if the steps so far have mixed shards of different computations. It waits for the device."""
        if self._context is not None and self._context.check is not None:
            self._context.check.compare_now("comparing the ranks' computations")

    def check_before_saving(self) -> None:
        """Raises if the ranks of a replica no longer train one model."""
        self.check_consistency()
        if self.agreement is not None:
            self.agreement.compare_replicated_weights("at a checkpoint")

    def check_gradients(self) -> None:
        """Raises if code on some ranks has changed the gradients. Call it before they are used."""
        if self.serving is not None:
            self.serving.check_gradients()

    # Optimizers

    @contextmanager
    def making_optimizers(self) -> Iterator[None]:
        show_cuts(self.module, False)  # the user may select layers by their exact class
        with Patches() as temporary:
            if self.serving is not None:  # an optimizer may copy the parameters before their order is agreed
                temporary.set(self.serving.gate, "trusts_order", True)
            yield
        show_cuts(self.module)
        self._align_optimizers()

    def adopt_optimizers(self) -> None:
        """Takes over the loop's optimizers, in place of any earlier ones."""
        self.optimizers = ShardedOptimizers()
        for optimizer in self._loop.optimizers:
            self.sharded_optimizer(optimizer)

    def sharded_optimizer(self, optimizer: Any) -> ShardedOptimizer:
        return self.optimizers.find_or_add(optimizer, self.mesh, self._uses_zero1)

    def _align_optimizers(self) -> None:
        optimizers = self._loop.optimizers
        if self._optimizer_order.follow(optimizers, self._loop.schedulers):
            self.optimizer_may_draw |= any(not type(each).__module__.startswith("torch.optim.") for each in optimizers)

    # A step

    def share_batch(self, batch: Any, source: object = None, is_moved: bool = False) -> Any:
        """Returns the batch that this rank is to work on. See `Loaders.share`."""
        if self.loaders is None or self.serving is None:
            return batch
        with self.serving.gate.lockstep("broadcasting the batch", self.mesh.model):
            return profiling.timed("handover of the batch", self.loaders.share, batch, source, is_moved)

    def step(self, function: Callable, args: tuple, training: bool, can_dry_run: bool = True) -> Any:
        """Runs one step, and returns `function(*args)` with its sharded tensors gathered.

        Pass `can_dry_run=False` if a dry run would use up the arguments.
        """
        with self.lockstep("the start of a training step") if training else nullcontext():
            return self._step(function, args, training, can_dry_run)

    def _step(self, function: Callable, args: tuple, training: bool, can_dry_run: bool) -> Any:
        self.mesh.watch()  # a nested run inside a hook may have stopped the watchdog
        self._gradient_memory.release()
        self._agree(training)
        self._reshard_if_due(training)
        self._is_tracing = self._planning.is_first(training)
        if self._is_tracing and can_dry_run and self._planning.plan_ahead(partial(self._dry_step, function), args):
            self._reshard()
        self._share_buffers(training)
        if training:
            self._store.before_training_step(self._new_parameters.in_order())

        check = self._context.check if training and self._context is not None else None
        if check is not None:
            check.start_step(self._loop.is_manual)
        with ExitStack() as stack:
            if self._is_tracing:
                stack.enter_context(self._tracing(training))
            stack.enter_context(self._running(training))
            if training:
                stack.enter_context(self._store.in_step("a training step"))
            with self._layers_patched(training):
                output = function(*args)
            output = with_full_tensors(output)
            if check is not None:
                check.end_step(output.get("loss") if isinstance(output, Mapping) else output)
        if not training and self.agreement is not None:  # check before a callback sees the output
            if self._goal is Goal.PREDICT:
                self.mesh.synchronize()
            self.mesh.model.compare_queued("the end of a step")
        return output

    @contextmanager
    def backward(self) -> Iterator[None]:
        """Wraps a backward pass. When it ends, the gradients are averaged over the replicas."""
        reducing = nullcontext() if self._reducer is None else self._reducer.backward_pass()
        with self.lockstep("a backward pass"), Patches() as temporary:
            self.check_gradients()
            if self._context is not None:
                temporary.set(self._context, "is_training", True)
            idle_hooks = set() if self._reducer is None else self._reducer.idle_hooks()
            temporary.enter(self._gradient_memory.backward_pass(self._loop.updates, idle_hooks))
            temporary.enter(self._layers_patched())
            if self._is_tracing:  # a checkpoint must recompute eagerly, as its forward pass ran
                temporary.enter(eagerly())
            with (
                self.mesh.steady(within_replica=not self._is_tracing),
                self._store.in_step("a backward pass"),
                reducing,
            ):
                yield
            if self.agreement is not None:
                self.mesh.model.compare_queued("the end of a backward pass")
                if self._is_tracing:  # most differences show in the first step, before any update
                    self.check_consistency()
            mirrors.settle(self._context)

    def no_sync(self) -> AbstractContextManager:
        """Backward passes inside this context only accumulate gradients, as under DDP's `no_sync`."""
        return nullcontext() if self._reducer is None else self._reducer.no_sync()

    def _agree(self, training: bool) -> None:
        """Synchronises whatever the user's code may have changed since the last step."""
        if training or not self._store.spans_replicas:  # replicas may evaluate different numbers of batches
            mirrors.settle(self._context)
        has_new_parameters = (
            self.mesh.world.size > 1 or self._recomputation is not None
        ) and self._new_parameters.look()
        if self.agreement is not None and (training or self._broadcast is not None):
            self.agreement.before_step(has_new_parameters)
        if training:
            self._new_parameters.share_among_replicas(self.replicas, self.mesh.data)
            self._align_optimizers()
            if self._recomputation is not None:
                self._recomputation.before_step(has_new_parameters)
            if self._context is not None and self._context.assigned:
                self._sharder.rejoin(self._loop.optimizers)

    def _reshard_if_due(self, training: bool) -> None:
        # Replicas may evaluate different numbers of batches.
        all_are_here = training or not self._trains or self.replicas.size == 1
        if all_are_here and self._reshard_after is not None and self._loop.updates > self._reshard_after:
            self._reshard()

    def _reshard(self) -> None:
        self._reshard_after = None
        if self._reducer is not None:
            self._reducer.detach()
        with nullcontext() if self.serving is None else self.serving.resharding():
            self._follow_plan(self._loop.optimizers if self._trains else [])
        self._store.set_weights(self._new_parameters.in_order())  # an evaluation step may come next

    def _follow_plan(self, optimizers: Sequence[Any]) -> None:
        self._sharder.apply(self.plan, optimizers)
        if self._context is not None:
            self._patches.set(self._context, "by_tokens", self.plan.by_tokens or frozenset())
            self._patches.set(self._context, "plain_functions", self.plan.plain_functions)

    def _dry_step(self, function: Callable, *args: Any) -> None:
        self._loop.prepare_dry_run()
        function(*args)

    def _share_buffers(self, training: bool) -> None:
        """Broadcasts the buffers when DDP would: before the first step, and after each reduction."""
        if self._trains and self.replicas.size > 1 and self.config.broadcast_buffers:
            if self._buffers_are_due:
                broadcast_buffers(self.module, self.replicas)
            self._buffers_are_due = training and self._reducer is not None and not self._reducer.is_accumulating

    @contextmanager
    def _tracing(self, training: bool) -> Iterator[None]:
        updates = self._loop.updates
        with eagerly(), self._planning.tracing(training, self._loop.optimizers):
            yield
        # A training step's graph may live until the optimizer has stepped, so resharding waits for that. After an
        # evaluation step it can happen at once.
        self._reshard_after = updates if training else updates - 1
        if (training or not self._trains) and dict(self.plan) != self._reported:
            self._reported = dict(self.plan)
            report(self.plan, self.config.remedies())

    @contextmanager
    def _running(self, training: bool) -> Iterator[None]:
        """Wraps the user's own part of a step."""
        context, reducer = self._context, self._reducer if training else None
        may_update = training and self._loop.is_manual
        if reducer is not None:
            reducer.attach()
            reducer.follows_any_backward = may_update
        if self._recomputation is not None:
            self._recomputation.is_active = training
        try:
            with (
                nullcontext() if self.agreement is None else self.agreement.step(),
                self.mesh.steady(within_replica=not self._is_tracing and not may_update),
            ):
                yield
        finally:
            if self._recomputation is not None:
                self._recomputation.is_active = False
            if context is not None:
                context.clear_step_caches()
            if reducer is not None:
                reducer.follows_any_backward = False
