"""One Trainer call, such as `fit`: it tells the engine about the Trainer, and adapts the Trainer to the engine."""

import os
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from lightning.fabric.utilities.seed import pl_worker_init_function
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch.utils.data import DataLoader
from torchmetrics import Metric

from lightning_mp._compat.patches import Patches
from lightning_mp._compat.trainer import run_patches
from lightning_mp._compat.trainer.internals import running_hook
from lightning_mp._compat.trainer.namespaces import namespace_of
from lightning_mp.comm import profiling
from lightning_mp.integrations.trainer.signals import Signals
from lightning_mp.integrations.trainer.writers import write_once
from lightning_mp.run.engine import Engine
from lightning_mp.run.loaders import warn_of_equal_streams
from lightning_mp.run.loop import Goal, Loop

if TYPE_CHECKING:
    from lightning_mp.integrations.trainer.strategy import HybridParallelStrategy

# These are not told of our collectives: torch's profiler sees them by itself, and cProfile cannot be started twice.
_SILENT_PROFILERS = {"PassThroughProfiler", "PyTorchProfiler", "AdvancedProfiler"}


class TrainerLoop(Loop):
    """Presents a Trainer to the engine."""

    per_rank_modules = (Metric,)

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    optimizers = property(lambda self: self._trainer.optimizers)  # type: ignore[assignment]
    schedulers = property(lambda self: [each.scheduler for each in self._trainer.lr_scheduler_configs])  # type: ignore[assignment]
    updates = property(lambda self: self._trainer.global_step)  # type: ignore[assignment]
    is_manual = property(lambda self: not self._trainer.lightning_module.automatic_optimization)  # type: ignore[assignment]

    def move_module(self) -> None:
        self._trainer.strategy.model_to_device()

    def without_logging(self) -> Patches:
        patches = Patches()
        patches.set(self._trainer.lightning_module, "log", lambda *args, **kwargs: None)
        return patches

    def prepare_dry_run(self) -> None:
        trainer = self._trainer
        trainer.loggers = [namespace_of(trainer).DummyLogger() for _ in trainer.loggers]
        for name in ("log", "log_dict", "manual_backward", "clip_gradients"):
            setattr(trainer.lightning_module, name, lambda *args, **kwargs: None)
        vars(trainer.strategy)["optimizer_step"] = lambda optimizer, closure, *args, **kwargs: closure()


def goal_of(trainer: Trainer) -> Goal:
    if trainer.state.fn == TrainerFn.FITTING:
        return Goal.TRAIN
    return Goal.PREDICT if trainer.state.fn == TrainerFn.PREDICTING else Goal.EVALUATE


class TrainerCall:
    """Adapts the Trainer to an engine that has started. The changes end with `patches`."""

    def __init__(self, patches: Patches, trainer: Trainer, strategy: "HybridParallelStrategy", engine: Engine) -> None:
        self._trainer, self._strategy, self.engine, self._names = trainer, strategy, engine, namespace_of(trainer)
        self.signals = Signals(trainer, engine.mesh.world)
        self._compares_streams = engine.replicas.size > 1
        patches.on_undo(self.signals.remove)
        strategy._counting.watch(patches, trainer)
        profiler = trainer.profiler  # type: ignore[attr-defined]
        if _SILENT_PROFILERS.isdisjoint(cls.__name__ for cls in type(profiler).__mro__):
            profiling.listeners.append(listener := profiler.profile)
            patches.on_undo(profiling.listeners.remove, listener)
        run_patches.before_training_batches(patches, trainer, self.signals.act)
        run_patches.count_replicas(patches, trainer, engine.replicas.size)
        if engine.loaders is not None:  # Several ranks have the same samples.
            write_once(patches, trainer, engine.mesh)
        run_patches.replace_linking(patches, trainer, strategy._checkpoints.link)
        run_patches.around_requeue_save(patches, trainer, strategy._checkpoints.save_before_requeue)
        if engine.replicas.size == 1:
            run_patches.act_as_one_device(patches, trainer)

    def inspect_loader(self, loader: Any) -> None:
        """Makes a loader give the same samples to all ranks of a replica, or rejects it."""
        if self.engine.loaders is None:
            return
        habits, environment = self._strategy._habits, self._strategy.cluster_environment
        assert habits.samplers is not None and environment is not None
        habits.samplers.split_for_loop(loader)
        has_launcher = environment.creates_processes_externally
        self.engine.loaders.inspect(loader, habits.knows_world_size, has_launcher or habits.knows_rank)
        if isinstance(loader, DataLoader) and loader.worker_init_fn is None and int(os.getenv("PL_SEED_WORKERS", "0")):
            loader.worker_init_fn = partial(pl_worker_init_function, rank=self.engine.replicas.rank)

    def broadcast_batch(self, batch: Any, dataloader_idx: int) -> Any:
        """Returns the batch of the replica's first rank."""
        trainer = self._trainer
        if self.engine.loaders is None or running_hook(trainer.lightning_module) != "batch_to_device":
            return batch  # No other rank needs this batch, or the caller is the user's code and not a loop.
        holders = (trainer.lightning_module, getattr(trainer, "datamodule", None))
        is_moved = not any(self._names.is_overridden("transfer_batch_to_device", holder) for holder in holders)
        return self.engine.share_batch(batch, (trainer.state.stage, dataloader_idx), is_moved)

    def step(self, step: Callable, args: tuple, kwargs: dict, training: bool) -> Any:
        takes_iterator = bool(args) and isinstance(args[0], self._names.DataFetcherWrapper)
        if takes_iterator:
            args = (self._broadcasting_iterator(args[0]), *args[1:])
        elif training and self._compares_streams:
            self._compares_streams = False
            warn_of_equal_streams(self._trainer.train_dataloader, args[:1], self.engine.replicas)
        function = partial(step, **kwargs) if kwargs else step
        return self.engine.step(function, args, training, can_dry_run=not takes_iterator)

    def _broadcasting_iterator(self, iterator: Any) -> Any:
        """Returns a `dataloader_iter` that broadcasts each batch, for steps that fetch their own batches."""
        broadcast, source = self.engine.share_batch, self._trainer.state.stage

        class Broadcasting(type(iterator)):  # type: ignore[misc]
            def __next__(self) -> Any:
                batch, *position = super().__next__()
                return broadcast(batch, source), *position

        return Broadcasting(iterator.data_fetcher)
