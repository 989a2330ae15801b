"""What happens around each step of one Trainer call."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_warn
from lightning_utilities import apply_to_collection
from torch import nn

from lightning_mp.comm.mesh import Mesh
from lightning_mp.engine.agreement import Agreement
from lightning_mp.engine.batch import BatchBroadcast
from lightning_mp.engine.config import Config
from lightning_mp.engine.loaders import Loaders
from lightning_mp.engine.module_state import Newcomers, broadcast_buffers
from lightning_mp.engine.sharder import Sharder, is_sharded
from lightning_mp.integrations.trainer.adapt import adapt, setting
from lightning_mp.integrations.trainer.signals import Signals
from lightning_mp.parallel.deferred import materialise
from lightning_mp.parallel.linear import show_cuts
from lightning_mp.parallel.optimizer.order import OptimizerOrder
from lightning_mp.parallel.reducer import Reducer
from lightning_mp.tensor import bypasses, dispatch, mirrors
from lightning_mp.tensor.collectives import taps
from lightning_mp.tensor.sharded import Proxy, assigned, full_tensor


class Run:
    def __init__(self, trainer: Trainer, mesh: Mesh, config: Config, loaded_later: Collection[str] = ()) -> None:
        module, device = trainer.lightning_module, trainer.strategy.root_device
        self._trainer, self._module, self._mesh, self._config = trainer, module, mesh, config
        self._fitting = trainer.state.fn == TrainerFn.FITTING
        self.replicas = mesh.world if config.layerwise else mesh.data
        if self._fitting and self.replicas.size > 1 and any(map(nn.parameter.is_lazy, module.parameters())):
            raise ValueError(
                "Replicas would initialise lazy layers differently. Run one batch through the module first."
            )
        mesh.model.own_samples = config.layerwise
        dispatch.own_samples |= config.layerwise

        ranks = mesh.model.size
        if config.layerwise and trainer.predicting and not (is_sharded(module) or materialise.has_meta(module)):
            ranks = 1  # the ranks may have different numbers of batches
        self.sharder = Sharder(module, mesh, config, mesh.world if self._fitting else mesh.model, ranks)
        self.sharder.start(loaded_later)
        self._unwatched = {True, False} if ranks > 1 else set()  # training steps, and the others
        self._is_watched = False  # the current step
        self._apply_after: int | None = None  # the global step after which a new plan takes effect

        self.broadcast = self.loaders = self.reducer = None
        if mesh.model.size > 1 and not config.layerwise:
            self.broadcast = BatchBroadcast(mesh.model, device)
            self.loaders = Loaders(self.broadcast, mesh.data.rank, mesh.data.size)
        # Accelerators' kernels need not be deterministic, so copies of a weight could drift apart within a replica.
        whole_group = self.replicas if mesh.is_deterministic else mesh.world
        if self._fitting and whole_group.size > 1:
            names = mesh.world.broadcast_object(list(dict(module.named_parameters())), 0, "ordering the parameters")
            self.reducer = Reducer(module, mesh.data, whole_group, config.bucket_bytes, names)
        self._buffers_due = True
        self._newcomers, self._agreement = Newcomers(module), None
        self._order = OptimizerOrder(module, mesh, config.shard_optimizer)
        self.signals = Signals(trainer, mesh.world)
        self._undo = ExitStack()
        adapt(trainer, self._undo, self.replicas, self.broadcast is not None and mesh.model.rank > 0, self.signals)
        if mesh.world.size > 1:  # a device's thread and the host's would race each other to their collectives
            self._undo.enter_context(torch.autograd.set_multithreading_enabled(False))
        if ranks > 1:
            random_state = None if self.broadcast is None else self.broadcast.random_state
            self._agreement = agreement = Agreement(trainer, mesh.model, random_state, self._newcomers)
            self._undo.callback(agreement.close)
            if random_state is not None:
                profile = agreement.around_hooks(trainer.profiler.profile)  # type: ignore[attr-defined]
                self._undo.enter_context(setting(trainer.profiler, "profile", profile))  # type: ignore[attr-defined]
            self._undo.enter_context(torch.compiler.set_stance("force_eager"))
            bypasses.install()  # under that stance `flex_attention` needs its guard, even if nothing is sharded
            if any(map(_is_compiled, module.modules())):
                rank_zero_warn(
                    "torch.compile cannot trace sharded tensors, so this run is eager. The results are the same."
                )

    def close(self) -> None:
        taps.clear()
        if self.reducer is not None:
            self.reducer.detach()
        self._undo.close()
        mirrors.settle()

    @contextmanager
    def configuring_optimizers(self) -> Iterator[None]:
        show_cuts(self._module, False)  # layers may be chosen by their exact class
        yield
        show_cuts(self._module)
        self._align_optimizers()

    def _align_optimizers(self) -> None:
        optimizers = self._trainer.optimizers
        is_new = self._order.follow(optimizers, [config.scheduler for config in self._trainer.lr_scheduler_configs])
        is_foreign = is_new and any(not type(each).__module__.startswith("torch.optim.") for each in optimizers)
        if is_foreign and self._agreement is not None:
            self._agreement.watch_hook("on_before_optimizer_step")  # the optimizer may draw random numbers

    def _agree(self, training: bool) -> None:
        """What user code may have changed since the last step."""
        if mirrors.opened:
            mirrors.settle()
        has_newcomers = self._mesh.world.size > 1 and self._newcomers.look()
        if self._agreement is not None and (training or self.broadcast is not None):
            self._agreement.before_step(has_newcomers)
        if training:
            self._newcomers.share_among_replicas(self.replicas, self._mesh.data)
            self._align_optimizers()

    def step(self, step: Callable, training: bool, args: tuple, kwargs: dict) -> Any:
        trainer, reducer = self._trainer, self.reducer if training else None
        self._mesh.watch()  # a Trainer that ran in a callback has ended the watch
        self._agree(training)
        if training and assigned:
            self.sharder.rejoin(trainer.optimizers)
        in_step = training or not self._fitting or self.replicas.size == 1  # replicas may evaluate unequally long
        if in_step and self._apply_after is not None and trainer.global_step > self._apply_after:
            self._apply_after = None
            if self.reducer is not None:
                self.reducer.detach()
            self.sharder.apply(trainer.optimizers if self._fitting else [])
        if self.loaders is not None:
            args = tuple(self.loaders.shared_iterator(arg, trainer.state.stage) for arg in args)
        if self._fitting and self.replicas.size > 1 and self._config.broadcast_buffers:
            if self._buffers_due:
                broadcast_buffers(self._module, self.replicas)
            self._buffers_due = reducer is not None and not reducer.blocked
        if reducer is not None:
            reducer.attach()
            reducer.follows_any_backward = not self._module.automatic_optimization
        watch, before = training in self._unwatched, trainer.global_step
        self._is_watched = watch
        may_update = training and not self._module.automatic_optimization
        try:
            with (
                self.sharder.tracing(report=training or not self._fitting) if watch else nullcontext() as tracer,
                self._steady(within_replica=not watch and not may_update),
            ):
                output = _ordinary(step(*args, **kwargs))
                loss = output.get("loss") if isinstance(output, Mapping) else output
                if tracer is not None and training and isinstance(loss, torch.Tensor):
                    tracer.compare("the loss", loss)
        finally:
            taps.clear()
            if reducer is not None:
                reducer.follows_any_backward = False
        if not training and self._agreement is not None:  # before a callback gets the output
            if trainer.predicting:
                self._mesh.synchronize()
            self._mesh.model.compare_queued("the end of a step")
        if watch:  # a training step's graph may live until the optimizer has stepped
            self._unwatched -= {training, False}
            self._apply_after = before if training else -1
        return output

    @contextmanager
    def _steady(self, within_replica: bool) -> Iterator[None]:
        """Collectives are queued without waiting for other hosts. They must be compared before their results count."""
        mesh = self._mesh
        with ExitStack() as stack:
            for group in () if mesh.device is None else (mesh.model, mesh.data, mesh.world):
                if group is not mesh.model or within_replica:
                    stack.enter_context(group.steady())
            yield

    @contextmanager
    def backward_pass(self) -> Iterator[None]:
        averaging = nullcontext() if self.reducer is None else self.reducer.backward_pass()
        with self._steady(within_replica=not self._is_watched), averaging:
            yield
        if self._agreement is not None:
            self._mesh.model.compare_queued("the end of a backward pass")
        if mirrors.opened:
            mirrors.settle()

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        with nullcontext() if self.reducer is None else self.reducer.no_sync():
            yield


def _is_compiled(module: nn.Module) -> bool:
    return any(
        getattr(module, name, None) is not None for name in ("_compiler_ctx", "_compiled_call_impl", "_orig_mod")
    )


def _holds_proxy(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return isinstance(value, Proxy)
    if isinstance(value, (Mapping, list, tuple)):
        return any(map(_holds_proxy, value.values() if isinstance(value, Mapping) else value))
    return dataclasses.is_dataclass(value) and _holds_proxy(getattr(value, "__dict__", ()))


def _ordinary(output: Any) -> Any:
    """Callbacks may read a step's output on one rank only."""
    if not _holds_proxy(output):
        return output
    return apply_to_collection(output, Proxy, full_tensor, "the output of a step", allow_frozen=True)
