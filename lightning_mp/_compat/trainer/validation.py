"""A validation that a signal interrupts runs again from its first batch when the job resumes.

Left to itself Lightning would skip it, or report a metric over some of its batches.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn


@contextmanager
def rewound(trainer: Trainer) -> Iterator[None]:
    """Sets the loop's progress back for a checkpoint that is saved inside, or on an exception from inside."""
    progress = trainer.fit_loop.epoch_loop.val_loop.batch_progress
    before = progress.state_dict()
    if trainer.sanity_checking:
        progress.reset()
    elif trainer.state.fn == TrainerFn.FITTING:
        earlier = progress.total.completed - progress.current.completed
        progress.reset()
        progress.total.increment_by(earlier)
        # One batch that has started and not ended is how Lightning knows an interrupted validation.
        progress.total.ready = progress.total.started = earlier + 1  # type: ignore[attr-defined]
    yield
    progress.load_state_dict(before)


def run(trainer: Trainer, run_the_loop: Callable[[], Any]) -> Any:
    """Runs a validation of `fit`. After one that had been interrupted, training goes on as if it had not."""
    loop = trainer.fit_loop.epoch_loop.val_loop
    if not loop.restarted_mid_evaluation:
        return run_the_loop()
    loop.batch_progress.total.reset_on_restart()  # Otherwise later checkpoints would look interrupted too.
    outputs = run_the_loop()
    # In a resumed epoch Lightning skips ReduceLROnPlateau's step, since it lacks the metric. Now it has that.
    monitors = [config.monitor for config in trainer.lr_scheduler_configs if config.reduce_on_plateau]
    if all(monitor in trainer.callback_metrics for monitor in monitors):
        trainer.fit_loop._restarting = False
    return outputs
