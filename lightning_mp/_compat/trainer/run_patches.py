"""Patches for where a Trainer takes every rank for a replica, or offers no hook. They end with the Trainer call."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.call import _call_strategy_hook

from lightning_mp._compat.patches import Patches
from lightning_mp._compat.trainer import validation
from lightning_mp._compat.trainer.namespaces import namespace_of


def _around(patches: Patches, owner: Any, name: str, wrapper: Callable) -> None:
    """Makes the method call `wrapper`, with the original method as the first argument."""
    patches.wrap(owner, name, lambda method: partial(wrapper, method))


def always_tear_down(patches: Patches, trainer: Trainer) -> None:
    """Runs the teardown that Lightning skips if an `on_exception` hook or a logger raises a second exception."""

    def interrupt(lightnings: Callable, caller: Trainer, exception: BaseException) -> None:
        try:
            lightnings(caller, exception)
        except BaseException:
            if caller is trainer:
                trainer.strategy.on_exception(exception)
                trainer._teardown()
            raise

    _around(patches, namespace_of(trainer).calls, "_interrupt", interrupt)


def act_as_one_device(patches: Patches, trainer: Trainer) -> None:
    """Switches off the distributed sampler and lets `training_step` return None, for a run with one replica."""
    # Lightning's sampler would shuffle a loader that does not, and in another order one that does.
    patches.set(trainer._accelerator_connector, "use_distributed_sampler", False)
    optimization = trainer.fit_loop.epoch_loop.automatic_optimization

    def step_that_may_return_none(kwargs: dict) -> Any:
        output = _call_strategy_hook(trainer, "training_step", *kwargs.values())
        trainer.strategy.post_training_step()
        return optimization.output_result_cls.from_training_step_output(output, trainer.accumulate_grad_batches)

    patches.set(optimization, "_training_step", step_that_may_return_none)


def count_replicas(patches: Patches, trainer: Trainer, replicas: int) -> None:
    """Tells `ThroughputMonitor` the number of replicas, or it would count each sample once for every rank."""
    names = namespace_of(trainer)
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, names.ThroughputMonitor):
            for throughput in callback._throughputs.values():
                throughput.world_size = replicas


def before_training_batches(patches: Patches, trainer: Trainer, function: Callable[[], None]) -> None:
    """Calls `function` before each training batch, in place of the broadcast by which Lightning learns of SIGTERM."""
    patches.set(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", function)


def around_training(patches: Patches, trainer: Trainer, batches: Callable, between: Callable) -> None:
    """Runs an epoch inside `batches(name)`, and the validations and checkpoints within it inside `between(name)`."""

    def inside(context: Callable, name: str, function: Callable, *args: Any, **kwargs: Any) -> Any:
        with context(name):
            return function(*args, **kwargs)

    loop = trainer.fit_loop.epoch_loop
    _around(patches, loop, "run", partial(inside, batches, "the start of a training epoch"))
    _around(patches, loop.val_loop, "run", partial(inside, between, "a validation"))
    _around(patches, trainer._checkpoint_connector, "dump_checkpoint", partial(inside, between, "on_save_checkpoint"))


def around_signal_handlers(patches: Patches, trainer: Trainer, setting_them: Callable) -> None:
    _around(patches, trainer._signal_connector, "register_signal_handlers", setting_them)


def around_evaluations(patches: Patches, trainer: Trainer, start: Callable, batch: Callable) -> None:
    """Wraps the start and each batch of all validation, test and prediction loops.

    It also makes an interrupted validation resume from its first batch.
    """
    in_fit = trainer.fit_loop.epoch_loop.val_loop
    _around(patches, in_fit, "run", partial(validation.run, trainer))
    for loop in (in_fit, trainer.validate_loop, trainer.test_loop):
        _around(patches, loop, "on_run_start", start)
        _around(patches, loop, "_evaluation_step", batch)
    _around(patches, trainer.predict_loop, "on_run_start", start)
    _around(patches, trainer.predict_loop, "_predict_step", batch)


def around_requeue_save(patches: Patches, trainer: Trainer, save: Callable) -> None:
    """Wraps the `save_checkpoint` that Lightning calls on SLURM's requeue signal."""

    def handle(lightnings: Callable, *args: Any) -> None:
        with Patches() as temporary:
            _around(temporary, trainer, "save_checkpoint", save)
            lightnings(*args)

    _around(patches, trainer._signal_connector, "_slurm_sigusr_handler_fn", handle)


def save_before_requeue_in(patches: Patches, trainer: Trainer, folder: str) -> None:
    """Makes the checkpoint for a requeue go into `folder`, and not into the Trainer's `default_root_dir`."""
    _around(patches, trainer._checkpoint_connector, "hpc_save_path", lambda lightnings, _: lightnings(folder))


def replace_linking(patches: Patches, trainer: Trainer, link: Callable[[str, str], None]) -> None:
    """Replaces the function by which `ModelCheckpoint(save_last="link")` makes its link."""
    saver = namespace_of(trainer).ModelCheckpoint
    lightnings = saver._link_checkpoint

    def choose(caller: Trainer, *paths: str) -> None:
        if caller is trainer:
            link(*paths)
        else:
            lightnings(caller, *paths)

    patches.set(saver, "_link_checkpoint", staticmethod(choose))


def replace_checkpoint_search(patches: Patches, trainer: Trainer, requeued: Callable, resolve: Callable) -> None:
    """Makes `requeued()` find a requeued job's checkpoint, and wraps the parsing of `ckpt_path` in `resolve`."""
    connector = trainer._checkpoint_connector
    lightnings = vars(type(connector))["_hpc_resume_path"].fget
    patches.set(
        type(connector),
        "_hpc_resume_path",
        property(lambda each: requeued() if each is connector else lightnings(each)),
    )
    _around(patches, connector, "_parse_ckpt_path", resolve)
