"""The places where a Trainer takes every rank for a replica and offers no hook. Each change ends with the run."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BasePredictionWriter, ThroughputMonitor
from lightning.pytorch.trainer.call import _call_strategy_hook

from lightning_mp.comm.group import Group
from lightning_mp.integrations.metrics import counting_once
from lightning_mp.integrations.trainer.signals import Signals


@contextmanager
def setting(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = {name: vars(owner)[name]} if name in vars(owner) else {}
    vars(owner)[name] = value
    try:
        yield
    finally:
        vars(owner).pop(name, None)
        vars(owner).update(before)


def adapt(trainer: Trainer, undo: ExitStack, replicas: Group, follows: bool, signals: Signals) -> None:
    """`follows` says that another rank of this replica has the same outputs and speaks for it."""
    loop, callbacks = trainer.fit_loop.epoch_loop, trainer.callbacks  # type: ignore[attr-defined]
    undo.callback(signals.remove)
    holders = [trainer.lightning_module, getattr(trainer, "datamodule", None), *callbacks]
    undo.enter_context(counting_once(replicas, holders))
    undo.enter_context(setting(loop, "_broadcast_sigterm_tensor", signals.act))
    if replicas.size == 1:
        # Lightning's sampler would shuffle a loader that does not, and in another order one that does.
        undo.enter_context(setting(trainer._accelerator_connector, "use_distributed_sampler", False))

        def step_that_may_be_skipped(kwargs: dict) -> Any:
            output = _call_strategy_hook(trainer, "training_step", *kwargs.values())
            trainer.strategy.post_training_step()
            result = loop.automatic_optimization.output_result_cls
            return result.from_training_step_output(output, trainer.accumulate_grad_batches)

        undo.enter_context(setting(loop.automatic_optimization, "_training_step", step_that_may_be_skipped))
    for callback in callbacks:
        if isinstance(callback, BasePredictionWriter) and follows:
            for name in ("write_on_batch_end", "write_on_epoch_end"):
                undo.enter_context(setting(callback, name, lambda *args, **kwargs: None))
        if isinstance(callback, ThroughputMonitor):
            for throughput in callback._throughputs.values():
                throughput.world_size = replicas.size
