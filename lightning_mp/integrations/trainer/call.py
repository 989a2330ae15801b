"""One Trainer call, such as `fit`: it tells the engine about the Trainer, and adapts the Trainer to the engine."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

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
from lightning_mp.integrations.trainer.apart import serve_in_hooks
from lightning_mp.integrations.trainer.checkpoints import Checkpoints
from lightning_mp.integrations.trainer.hooks import keep_agreement_in_hooks
from lightning_mp.integrations.trainer.signals import Signals
from lightning_mp.integrations.trainer.writers import write_once
from lightning_mp.run.engine import Engine
from lightning_mp.run.loaders import warn_of_equal_streams
from lightning_mp.run.loop import Goal, Loop

_SILENT_PROFILERS = {"PassThroughProfiler", "PyTorchProfiler", "AdvancedProfiler"}


class TrainerLoop(Loop):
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
    """`engine` has started. What this changes in the Trainer ends with `patches`."""

    def __init__(self, patches: Patches, trainer: Trainer, engine: Engine, checkpoints: Checkpoints) -> None:
        self._trainer, self.engine, self._names = trainer, engine, namespace_of(trainer)
        self.signals = Signals(trainer, engine.mesh.world)
        self._patches = patches
        self._compares_streams = engine.replicas.size > 1
        replicas, has_copies = engine.replicas, engine.loaders is not None  # further ranks have the same samples
        patches.on_undo(self.signals.remove)
        trainer.strategy._counting.watch(patches, trainer)  # type: ignore[attr-defined]
        # torch's profiler hears of the spans by itself, and cProfile cannot be started twice.
        profiler = trainer.profiler  # type: ignore[attr-defined]
        if _SILENT_PROFILERS.isdisjoint(cls.__name__ for cls in type(profiler).__mro__):
            profiling.listeners.append(listener := profiler.profile)
            patches.on_undo(profiling.listeners.remove, listener)
        run_patches.before_training_batches(patches, trainer, self.signals.act)
        run_patches.count_replicas(patches, trainer, replicas.size)
        if has_copies:
            write_once(patches, trainer, engine.mesh)
        run_patches.replace_linking(patches, trainer, checkpoints.link)
        run_patches.around_requeue_save(patches, trainer, checkpoints.save_before_requeue)
        if replicas.size == 1:
            run_patches.act_as_one_device(patches, trainer)

    def watch_hooks(self) -> None:
        """Collective."""
        patches, trainer, engine = self._patches, self._trainer, self.engine
        agreed = () if engine.loaders is None else keep_agreement_in_hooks(patches, trainer, engine)
        if engine.serving is not None:
            serve_in_hooks(patches, trainer, engine, agreed)

    def inspect_loader(self, loader: Any) -> None:
        if self.engine.loaders is None:
            return
        habits = self._trainer.strategy._habits  # type: ignore[attr-defined]
        habits.samplers.split_for_loop(loader)
        has_launcher = self._trainer.strategy.cluster_environment.creates_processes_externally  # type: ignore[attr-defined]
        self.engine.loaders.inspect(loader, habits.knows_world_size, has_launcher or habits.knows_rank)
        if isinstance(loader, DataLoader) and loader.worker_init_fn is None and int(os.getenv("PL_SEED_WORKERS", "0")):
            loader.worker_init_fn = partial(pl_worker_init_function, rank=self.engine.replicas.rank)

    def share_batch(self, batch: Any, dataloader_idx: int) -> Any:
        trainer = self._trainer
        if self.engine.loaders is None or running_hook(trainer.lightning_module) != "batch_to_device":
            return batch  # there is nobody to share it with, or the user asks and not a loop
        holders = (trainer.lightning_module, getattr(trainer, "datamodule", None))
        is_moved = not any(self._names.is_overridden("transfer_batch_to_device", holder) for holder in holders)
        return self.engine.share_batch(batch, (trainer.state.stage, dataloader_idx), is_moved)

    def step(self, step: Callable, args: tuple, kwargs: dict, training: bool) -> Any:
        takes_iterator = bool(args) and isinstance(args[0], self._names.DataFetcherWrapper)
        if takes_iterator:
            args = (self._sharing_iterator(args[0]), *args[1:])
        elif training and self._compares_streams:
            self._compares_streams = False
            warn_of_equal_streams(self._trainer.train_dataloader, args[:1], self.engine.replicas)
        function = partial(step, **kwargs) if kwargs else step
        return self.engine.step(function, args, training, can_dry_run=not takes_iterator)

    def _sharing_iterator(self, iterator: Any) -> Any:
        """For steps that take `dataloader_iter`."""
        share, source = self.engine.share_batch, self._trainer.state.stage

        class Sharing(type(iterator)):  # type: ignore[misc]
            def __next__(self) -> Any:
                batch, *position = super().__next__()
                return share(batch, source), *position

        return Sharing(iterator.data_fetcher)
